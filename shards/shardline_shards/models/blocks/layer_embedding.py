"""A layer's own embedding, gated by the residual stream, which it leaves as it is."""

from dataclasses import replace

from torch import Tensor

from shardline_checkpoint.blocks.layer_embedding import LayerEmbeddingLayout
from shardline_shards.inputs.batch import Batch
from shardline_shards.models.blocks.base import Block, Builder


class LayerEmbeddingBlock(Block):
    is_whole = True

    def __init__(self, layout: LayerEmbeddingLayout, builder: Builder) -> None:
        self._spec, self._first_id = layout.spec, layout.table.pieces[0].rows.start
        self._backend, self._collectives, self._embed = (
            builder.backend,
            builder.collectives,
            builder.embed,
        )
        self._table, self._from_embedding, self._gate, self._out = map(
            builder.matrix, layout.projections()
        )
        norm = replace(builder, prefix="").norm("per_layer_projection_norm", layout.spec.size)
        self._norm = replace(norm, weight=norm.weight * 0.5**0.5)  # the two parts are averaged so

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend, add_up, ids = self._backend, self._collectives.sum, batch.token_ids
        projected = add_up(backend.linear(self._embed(batch), self._from_embedding))
        own = add_up(backend.embed(ids, self._table, self._first_id))
        own = backend.multiply(own, (self._spec.size / 2) ** 0.5)
        both = backend.add_gated(backend.add_norm(projected, None, self._norm)[0], own)
        gates = backend.linear(x, self._gate, self._spec.activation)
        return backend.linear(backend.multiply(both, gates), self._out)
