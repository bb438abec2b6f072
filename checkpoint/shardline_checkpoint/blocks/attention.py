"""Attention with grouped queries."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from shardline_checkpoint.blocks.base import BlockLayout, BlockSpec
from shardline_checkpoint.families.rope import Rope
from shardline_checkpoint.layout import Piece, Projection, Slicer
from shardline_checkpoint.split import HeadShare, scaled, split_heads

# Which keys a query sees. A span is tokens that are computed in one step: an image, or the prompt
# of an encoder-decoder. Besides the past, a token may see the rest of its own span. A decoder's
# token sees either the past since the prompt's span ended, or only that span.
Sight = Literal["past", "span", "after_span", "only_span"]


@dataclass(frozen=True)
class DistanceBias:
    """T5's: each head learns a score for each bucket of distances. Far buckets are wider."""

    name: str  # in full, since all the layers of a stack share it
    buckets: int
    farthest: int  # all beyond it share a bucket
    both_ways: bool  # half of the buckets are for keys that follow the query


@dataclass(frozen=True)
class Temperature:
    """Multiplies a query by `1 + gain * log(1 + (position + offset) // period)`."""

    gain: float
    period: int
    offset: int = 0


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(BlockSpec):
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope | None
    window: int | None = None
    chunked: bool = False  # the window does not slide: a query sees only its own chunk
    soft_cap: float | None = None
    temperature: Temperature | None = None
    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out: str = "self_attn.o_proj"
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: tuple[str, str] | None = None  # of queries and keys; "" is one with no weight
    value_norm: bool = False  # it has no weight
    values_from_keys: bool = False  # they are the keys' projection, before its norm and rotation
    sinks: str | None = None  # a logit for each head, which takes a share of the softmax
    gated: bool = (
        False  # each head's queries are followed by gates, whose sigmoids weigh its result
    )
    shares_cache: bool = False  # it reads that of the last layer before it with the same window
    borrows_cache: bool = False  # it writes its own keys over those, and needs them for one step
    sees: Sight = "past"
    distance_bias: DistanceBias | None = None

    def layout(self, slicer: Slicer) -> "AttentionLayout":
        size, (q, k, v) = self.head_size, self.qkv
        shares = split_heads(self.heads, self.kv_heads, size, slicer.ranks, slicer.group_size)
        share, order = shares[slicer.rank], self.rope.order(size) if self.rope else range(size)
        stride = size * (1 + self.gated)
        queries, keys = self.heads * stride, self.kv_heads * size
        whole = queries + 2 * keys if q == k else None

        def piece(name: str, first: int, heads: range, stride: int, within: Iterable[int]) -> Piece:
            outputs = whole or (queries if name == q else keys)
            rows = _rows_of_heads(first, heads, stride, tuple(within))
            return replace(rows, name=slicer.prefix + name, outputs=outputs)

        pieces = [piece(q, 0, share.heads, stride, order)]
        if not self.shares_cache:
            firsts = (queries, queries + keys) if whole else (0, 0)
            pieces.append(piece(k, firsts[0], share.kv_heads, size, order))
            values = k if self.values_from_keys else v
            pieces.append(piece(values, firsts[1], share.kv_heads, size, range(size)))
        gates = [piece(q, size, share.heads, stride, range(size))] if self.gated else []
        return AttentionLayout(
            self,
            share,
            slicer.stacked(pieces, self.qkv_bias),
            slicer.second(self.out, [scaled(each.heads, size) for each in shares], self.out_bias),
            slicer.stacked(gates, self.qkv_bias) if gates else None,
        )


@lru_cache(256)  # they are thousands, and alike in every layer
def _rows_of_heads(first: int, heads: range, stride: int, within: tuple[int, ...]) -> Piece:
    return Piece.of("", 0, (first + head * stride + i for head in heads for i in within))


@dataclass(frozen=True)
class AttentionLayout(BlockLayout):
    spec: AttentionSpec
    share: HeadShare
    qkv: Projection
    out: Projection
    gate: Projection | None

    @property
    def norm_names(self) -> tuple[str, ...]:
        return (self.spec.head_norms or ())[: 1 if self.spec.shares_cache else 2]

    def projections(self) -> Iterable[Projection]:
        return filter(None, (self.qkv, self.out, self.gate))

    def vector_values(self) -> int:
        spec = self.spec
        return sum(map(bool, self.norm_names)) * spec.head_size + bool(spec.sinks) * spec.heads

    def cache(self) -> tuple[int | None, int] | None:
        values = 2 * len(self.share.kv_heads) * self.spec.head_size
        return (
            None
            if self.spec.shares_cache or self.spec.borrows_cache
            else (self.spec.window, values)
        )
