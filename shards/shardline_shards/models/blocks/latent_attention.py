"""Attention over the latents themselves, which are never expanded to each head's key and value.

Each head's query is moved into the latents' space instead, and its result is moved out of it.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardline_checkpoint.blocks.latent_attention import LatentAttentionLayout
from shardline_shards.backends.base import Attention, Norm
from shardline_shards.backends.packed import dequantize
from shardline_shards.inputs.batch import Batch
from shardline_shards.layers.positions import PositionTables
from shardline_shards.models.blocks.base import Builder, CachingBlock

_NORM_EPS = 1e-6  # whatever the model's other norms have


class LatentAttentionBlock(CachingBlock):
    def __init__(self, layout: LatentAttentionLayout, builder: Builder) -> None:
        def norm(name: str, width: int) -> Norm:
            return replace(builder.norm(f"self_attn.{name}_layernorm", width), eps=_NORM_EPS)

        spec, self._backend, self._rope = layout.spec, builder.backend, layout.spec.rope
        self._queries = list(map(builder.matrix, layout.queries))
        self._query_norm = norm("q_a", spec.query_rank) if spec.query_rank else None
        self._key, self._out = builder.matrix(layout.key), builder.second(layout.out)
        self._into, self._out_of = map(builder.loader.head_matrices, _absorbed(layout, builder))
        self._cache: Any = None
        self.attention = Attention(
            heads=layout.heads,
            kv_heads=1,
            head_size=spec.rope_size + spec.latent_size,
            scale=spec.scale,
            key_norm=norm("kv_a", spec.latent_size),
            latent=spec.latent_size,
        )

    def bind(self, attention: Attention, cache: Any, tables: PositionTables) -> None:
        attention, self._cache = replace(attention, rotary=tables.rotary(self._rope)), cache
        self._storing, self._reading = replace(attention, heads=0), replace(attention, stores=False)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        backend = self._backend
        backend.attend(backend.linear(x, self._key), self._cache, batch, self._storing)
        queries = backend.linear(x, self._queries[0])
        if self._query_norm:
            queries = backend.add_norm(queries, None, self._query_norm)[0]
            queries = backend.linear(queries, self._queries[1])
        queries = backend.linear_by_head(queries, self._into)
        latents = backend.attend(queries, self._cache, batch, self._reading)
        return self._out(backend.linear_by_head(latents, self._out_of))


def _absorbed(layout: LatentAttentionLayout, builder: Builder) -> tuple[Tensor, Tensor]:
    """[heads, outputs, inputs]: from a query to [turning part | latent], and to a value."""
    spec = layout.spec
    whole = dequantize(builder.loader.weight(layout.expansion)).float()
    keys, values = whole.unflatten(0, (layout.heads, -1)).split(
        [spec.plain_size, spec.value_size], 1
    )
    turning = spec.rope_size
    into = whole.new_zeros(layout.heads, turning + spec.latent_size, spec.plain_size + turning)
    into[:, :turning, spec.plain_size :] = torch.eye(turning)[spec.rope.order(turning)]
    into[:, turning:, : spec.plain_size] = keys.mT
    return into, values
