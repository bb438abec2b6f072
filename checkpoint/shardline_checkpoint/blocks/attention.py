"""Attention with grouped queries."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardline_checkpoint.blocks.base import BlockLayout, BlockSpec
from shardline_checkpoint.families.rope import Rope
from shardline_checkpoint.layout import Projection, Slicer
from shardline_checkpoint.split import HeadShare, scaled, split_heads


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope | None
    window: int | None = None
    soft_cap: float | None = None
    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.o_proj"
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: tuple[str, str] | None = None  # of queries and keys

    def layout(self, slicer: Slicer) -> "AttentionLayout":
        size = self.head_size
        shares = split_heads(self.heads, self.kv_heads, size, slicer.ranks, slicer.group_size)
        share = shares[slicer.rank]
        queries = (self.heads * size, scaled(share.heads, size))
        keys = (self.kv_heads * size, scaled(share.kv_heads, size))
        qkv = slicer.by_rows(self.qkv, [queries, keys, keys], self.qkv_bias)
        out = slicer.by_columns(self.out, *queries, self.out_bias)
        return AttentionLayout(self, share, qkv, out)


@dataclass(frozen=True)
class AttentionLayout(BlockLayout):
    spec: AttentionSpec
    share: HeadShare
    qkv: Projection
    out: Projection

    def projections(self) -> Iterable[Projection]:
        return self.qkv, self.out

    def vector_values(self) -> int:
        return len(self.spec.head_norms or ()) * self.spec.head_size

    def cache(self) -> tuple[int | None, int]:
        return self.spec.window, 2 * len(self.share.kv_heads) * self.spec.head_size
