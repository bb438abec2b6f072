"""Attention with grouped queries."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from shardline_checkpoint.blocks.attention import AttentionLayout
from shardline_shards.backends.base import Attention
from shardline_shards.inputs.batch import Batch
from shardline_shards.layers.positions import PositionTables
from shardline_shards.models.blocks.base import Builder, CachingBlock


class AttentionBlock(CachingBlock):
    def __init__(self, layout: AttentionLayout, builder: Builder) -> None:
        self._spec = spec = layout.spec
        self._backend = builder.backend
        self._qkv, self._out = builder.matrix(layout.qkv), builder.matrix(layout.out)
        self._cache: Any = None
        norms = [builder.norm(name, spec.head_size) for name in spec.head_norms or ()]
        self.attention = Attention(
            heads=len(layout.share.heads),
            kv_heads=len(layout.share.kv_heads),
            head_size=spec.head_size,
            scale=spec.scale,
            window=spec.window,
            soft_cap=spec.soft_cap,
            query_norm=norms[0] if norms else None,
            key_norm=norms[1] if norms else None,
        )

    def bind(self, attention: Attention, cache: Any, tables: PositionTables) -> None:
        self.attention = replace(attention, rotary=tables.rotary(self._spec.rope))
        self._cache = cache

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend = self._backend
        x = backend.attend(backend.linear(x, self._qkv), self._cache, batch, self.attention)
        return backend.linear(x, self._out)
