"""Which heads, columns and tokens fall to each rank. Shares may be uneven, but never empty."""

from dataclasses import dataclass
from itertools import pairwise
from math import gcd

from shardline_checkpoint.errors import SetupError

EDGE = 64  # cuts fall on multiples of this where they can: it is the block of a 4-bit weight


@dataclass(frozen=True)
class HeadShare:
    heads: range
    kv_heads: range


def split(length: int, parts: int, unit: int = EDGE) -> list[range]:
    """Cut on multiples of `unit`, unless that would leave a part empty."""
    if length < parts:
        raise SetupError(
            f"A dimension of {length} cannot be split over {parts} shards. Lower --num-shard."
        )
    if length // unit < parts:
        unit = 1
    each, spare = divmod(length // unit, parts)
    starts = [(part * each + min(part, spare)) * unit for part in range(parts)]
    return [range(start, stop) for start, stop in pairwise([*starts, length])]


def split_heads(heads: int, kv_heads: int, head_size: int, ranks: int) -> list[HeadShare]:
    """Give each rank whole groups of heads, or part of one group and a copy of its KV head."""
    if ranks > heads:
        raise SetupError(
            f"The model has {heads} attention heads, too few for {ranks} shards. "
            f"Set --num-shard to {heads} or less."
        )
    group = heads // kv_heads
    if ranks <= kv_heads:
        shares = split(kv_heads, ranks, _count_to_an_edge(group * head_size))
        return [HeadShare(scaled(share, group), share) for share in shares]
    return [
        HeadShare(shifted(share, kv_head * group), range(kv_head, kv_head + 1))
        for kv_head, holders in enumerate(split(ranks, kv_heads, 1))
        for share in split(group, len(holders), _count_to_an_edge(head_size))
    ]


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)


def _count_to_an_edge(size: int) -> int:
    return EDGE // gcd(EDGE, size)
