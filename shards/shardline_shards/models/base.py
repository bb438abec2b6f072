"""The contract between a loaded model and the code that runs steps on it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from shardline_checkpoint.cache import CacheGroup
from shardline_shards.backends.base import AnyBackend, Forward
from shardline_shards.inputs.batch import Batch, Padding
from shardline_shards.weights.adapters import Adapters


class Model(ABC):
    """This rank's share of a decoder. Every rank makes the same calls."""

    impl: str  # "native" or "transformers"
    vocab_size: int
    weight_bytes: int  # held by this rank
    cache_groups: Sequence[CacheGroup]
    bit_exact: bool  # given a backend and collectives that are
    # `forward` makes the same backend and collective calls whatever the tokens are, and touches
    # activations in no other way, so a recording of it can be replayed.
    replayable: bool
    adapters: Adapters | None = None
    has_encoder = False
    is_head = False  # it reads another model's states, in `Batch.target_states`
    draft: "Model | None" = None  # its cache is the last paged one of `cache_groups`

    @abstractmethod
    def allocate(self, blocks: Sequence[int], max_positions: int) -> None:
        """Make each group's cache and the position tables, in place of any earlier ones."""

    def warm_up(self) -> None:  # noqa: B027
        """Run the weights that a step may leave out, which are a mixture's experts."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The final hidden state of each token: [tokens, width], the same on every rank."""

    def accelerated(self, backend: AnyBackend, padding: Padding) -> Forward:
        """An equivalent of `forward`, once the caches exist."""
        return backend.accelerate(self.forward, padding) if self.replayable else self.forward

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, vocab_size] for some rows of `forward`'s result, without padding."""
