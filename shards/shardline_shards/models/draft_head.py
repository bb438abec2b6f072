"""A checkpoint's own multi-token head: a short decoder that borrows its model's two tables.

From the model's state at one position and the token at the next, it predicts the token after that.
Given its own result in place of the model's state, it goes a token further.
"""

from dataclasses import replace

from torch import Tensor

from shardline_checkpoint.families.spec import DecoderSpec
from shardline_checkpoint.model_layout import Layout
from shardline_shards.backends.base import AnyBackend, Forward
from shardline_shards.collectives.base import Collectives
from shardline_shards.inputs.batch import Batch, Padding
from shardline_shards.models.blocks.base import Builder
from shardline_shards.models.decoder import Decoder
from shardline_shards.weights.loader import Loader


class DraftHead(Decoder):
    def __init__(
        self, spec: DecoderSpec, loader: Loader, collectives: Collectives, target: Decoder
    ) -> None:
        self._target = target
        super().__init__(spec, loader, collectives)

    def forward(self, batch: Batch) -> Tensor:
        backend, batch = self._backend, self._with_states(batch)
        assert batch.target_states is not None
        inputs = self._collectives.sum(self._target.embed(batch)), batch.target_states
        x, residual = (
            backend.linear(backend.add_norm(each, None, norm)[0], half)
            for each, norm, half in zip(inputs, self._norms, self._halves, strict=True)
        )
        return self._stack(x, residual, batch)

    def accelerated(self, backend: AnyBackend, padding: Padding) -> Forward:
        forward = super().accelerated(backend, lambda size: self._with_states(padding(size)))
        return lambda batch: forward(self._with_states(batch))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._target.logits(hidden)

    def _load_ends(self, layout: Layout, builder: Builder) -> None:
        spec = builder.spec
        assert spec.names.fusion
        self._norms = [builder.norm(name, spec.width) for name in spec.names.fusion.norms]
        self._halves = [builder.matrix(half) for half in layout.fusion]

    def _with_states(self, batch: Batch) -> Batch:
        """Warm-up's batches and padding have none."""
        if batch.target_states is not None:
            return batch
        shape, dtype = (len(batch.token_ids), self._spec.width), self._backend.activation_dtype
        return replace(batch, target_states=batch.token_ids.new_zeros(shape, dtype=dtype))
