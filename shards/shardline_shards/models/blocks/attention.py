"""Attention with grouped queries."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardline_checkpoint.blocks.attention import AttentionLayout, AttentionSpec
from shardline_checkpoint.images.vision import Vision
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.base import Attention, Rotary
from shardline_shards.inputs.batch import Batch
from shardline_shards.layers.positions import PositionTables, distance_buckets
from shardline_shards.models.blocks.base import Builder, CachingBlock


class AttentionBlock(CachingBlock):
    def __init__(self, layout: AttentionLayout, builder: Builder) -> None:
        self._spec = spec = layout.spec
        self._backend, size = builder.backend, spec.head_size
        self._qkv, self._out = builder.matrix(layout.qkv), builder.second(layout.out)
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
            sees="span" if _sees_whole_images(builder.spec.vision, spec) else spec.sees,
            distance_bias=_distance_bias(layout, builder),
            borrows_cache=spec.borrows_cache,
        )
        axes = builder.spec.vision.axes if builder.spec.vision else ()
        self._axes = torch.tensor(axes, device=self._backend.device) if axes else None

    def bind(self, attention: Attention, cache: Any, tables: PositionTables) -> None:
        rotary, gains = tables.rotary(self._spec.rope), tables.gains(self._spec.temperature)
        self.attention = replace(attention, rotary=rotary, query_gains=gains)
        self._cache = cache

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend, attention = self._backend, self.attention
        if batch.images and self._axes is not None and attention.rotary:
            # Each pair turns by its own axis, so the step gets a table with a row for each token.
            places, whole = batch.images.axes[:, self._axes], attention.rotary
            rotary = Rotary(whole.cos.gather(0, places), whole.sin.gather(0, places))
            attention = replace(attention, rotary=rotary)
            batch = replace(
                batch, positions=torch.arange(len(x), dtype=torch.int32, device=x.device)
            )
        y = backend.attend(backend.linear(x, self._qkv), self._cache, batch, attention)
        if self._gate is not None:
            y = backend.multiply(y, backend.linear(x, self._gate, "sigmoid"))
        return self._out(y)


def _sees_whole_images(vision: Vision | None, spec: AttentionSpec) -> bool:
    where = vision.bidirectional if vision else "never"
    return where == "always" or (where == "in_windows" and spec.window is not None)


def _distance_bias(layout: AttentionLayout, builder: Builder) -> Tensor | None:
    if (bias := layout.spec.distance_bias) is None:
        return None
    learnt = builder.loader.tensors.view(f"{bias.name}.weight", bias.buckets, layout.spec.heads)
    table = learnt.float()[distance_buckets(bias), as_slice(layout.share.heads)]
    return table.T.contiguous().to(builder.backend.device)
