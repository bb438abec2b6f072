"""A decoder's attention to the prompt that an encoder has read."""

from dataclasses import replace

from torch import Tensor

from shardline_checkpoint.blocks.cross_attention import CrossAttentionLayout
from shardline_shards.inputs.batch import Batch
from shardline_shards.models.blocks.attention import AttentionBlock
from shardline_shards.models.blocks.base import Builder


class CrossAttentionBlock(AttentionBlock):
    def __init__(self, layout: CrossAttentionLayout, builder: Builder) -> None:
        super().__init__(layout.queries, builder)
        self._keys_and_values = builder.matrix(layout.keys_and_values)

    def store(self, encoded: Tensor, source: Batch) -> None:
        keys_and_values = self._backend.linear(encoded, self._keys_and_values)
        writer = replace(self.attention, heads=0, stores=True)
        self._backend.attend(keys_and_values, self._cache, source, writer)
