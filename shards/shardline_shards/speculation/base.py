"""The contract between the runner and whatever guesses for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from shardline_shards.hardware.base import Array
from shardline_shards.inputs.chunks import Chunks
from shardline_shards.inputs.slots import Slots

# From the drafter's hidden states to the token after each of the chunks' samples.
Choose = Callable[[Tensor, Chunks], Array]


class Drafting(ABC):
    @abstractmethod
    def guess(self, chunks: Chunks, slots: Slots, choose: Choose) -> None:
        """Before a step, write each chunk's drafts among its tokens."""

    def follow(  # noqa: B027
        self, chunks: Chunks, slots: Slots, hidden: Tensor, ids: Tensor | None
    ) -> None:
        """After a step, take the model's states, and what it sampled if anything."""


def for_drafter(chunks: Chunks) -> Chunks:
    """It has no recurrent state, and samples once in a chunk that has drafts."""
    none, samples = chunks.state_reads[:0], chunks.draft_counts.clip(max=1)
    return replace(chunks, sample_counts=samples, state_reads=none, state_writes=none)
