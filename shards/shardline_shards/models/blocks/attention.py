"""Attention with grouped queries."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from shardline_checkpoint.blocks.attention import AttentionLayout
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.base import Attention
from shardline_shards.inputs.batch import Batch
from shardline_shards.layers.positions import PositionTables
from shardline_shards.models.blocks.base import Builder, CachingBlock


class AttentionBlock(CachingBlock):
    def __init__(self, layout: AttentionLayout, builder: Builder) -> None:
        self._spec = spec = layout.spec
        self._backend, size = builder.backend, spec.head_size
        self._qkv, self._out = builder.matrix(layout.qkv), builder.matrix(layout.out)
        self._gate = builder.matrix(layout.gate) if layout.gate else None
        self._cache: Any = None
        order = spec.rope.order(size) if spec.rope else list(range(size))
        saved = (builder.norm(name, size) for name in layout.norm_names)
        norms = (replace(norm, weight=norm.weight[order]) for norm in saved)
        sinks = builder.vector(spec.sinks, spec.heads) if spec.sinks else None
        self.attention = Attention(
            heads=len(layout.share.heads),
            kv_heads=len(layout.share.kv_heads),
            head_size=size,
            scale=spec.scale,
            window=spec.window,
            chunked=spec.chunked and spec.window is not None,
            soft_cap=spec.soft_cap,
            query_norm=next(norms, None),
            key_norm=next(norms, None),
            value_norm=builder.norm("", size) if spec.value_norm else None,
            sinks=None if sinks is None else sinks[as_slice(layout.share.heads)].clone(),
            stores=not spec.shares_cache,
        )

    def bind(self, attention: Attention, cache: Any, tables: PositionTables) -> None:
        rotary, gains = tables.rotary(self._spec.rope), tables.gains(self._spec.temperature)
        self.attention = replace(attention, rotary=rotary, query_gains=gains)
        self._cache = cache

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend = self._backend
        y = backend.attend(backend.linear(x, self._qkv), self._cache, batch, self.attention)
        if self._gate is not None:
            y = backend.multiply(y, backend.linear(x, self._gate, "sigmoid"))
        return backend.linear(y, self._out)
