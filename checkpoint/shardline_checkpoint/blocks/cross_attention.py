"""A decoder's attention to the prompt that an encoder has read.

Its keys and values lie at the prompt's positions in the cache of the layer's own attention, which
has none there.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardline_checkpoint.blocks.attention import AttentionLayout, AttentionSpec
from shardline_checkpoint.blocks.base import BlockLayout, BlockSpec
from shardline_checkpoint.layout import Projection, Slicer


@dataclass(frozen=True)
class CrossAttentionSpec(BlockSpec):
    attention: AttentionSpec

    def layout(self, slicer: Slicer) -> "CrossAttentionLayout":
        _, *keys_and_values = self.attention.layout(slicer).qkv.pieces
        reader = replace(self.attention, shares_cache=True, sees="only_span")
        return CrossAttentionLayout(reader.layout(slicer), slicer.stacked(keys_and_values))


@dataclass(frozen=True)
class CrossAttentionLayout(BlockLayout):
    queries: AttentionLayout
    keys_and_values: Projection

    def projections(self) -> Iterable[Projection]:
        return *self.queries.projections(), self.keys_and_values
