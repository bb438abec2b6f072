"""Gemma 4's small embedding for each layer, which the residual stream gates."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardline_checkpoint.activations import Activation
from shardline_checkpoint.blocks.base import BlockLayout, BlockSpec
from shardline_checkpoint.layout import Projection, Slicer, table
from shardline_checkpoint.split import scaled, split


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingSpec(BlockSpec):
    """All the layers' parts lie side by side, in a table and in a projection of the embedding."""

    layer: int
    layers: int
    size: int
    vocab_size: int
    activation: Activation

    def layout(self, slicer: Slicer) -> "LayerEmbeddingLayout":
        size, every, width = self.size, self.layers * self.size, slicer.width
        own = scaled(range(self.layer, self.layer + 1), size)
        tokens = split(self.vocab_size, slicer.ranks)[slicer.rank]
        whole = table("embed_tokens_per_layer", self.vocab_size, every, tokens, "embedding")
        return LayerEmbeddingLayout(
            self,
            replace(whole, columns=own),
            table("per_layer_model_projection", every, width, own, "layer"),
            slicer.by_rows(["per_layer_input_gate"], [(size, range(size))]),
            slicer.by_rows(["per_layer_projection"], [(width, range(width))], inputs=size),
        )


@dataclass(frozen=True)
class LayerEmbeddingLayout(BlockLayout):
    spec: LayerEmbeddingSpec
    table: Projection
    from_embedding: Projection
    gate: Projection
    out: Projection

    def projections(self) -> Iterable[Projection]:
        return self.table, self.from_embedding, self.gate, self.out

    def vector_values(self) -> int:
        return self.spec.size
