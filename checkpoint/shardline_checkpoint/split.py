"""Which heads, columns and tokens fall to each rank. Shares may be uneven, but never empty."""

from dataclasses import dataclass
from itertools import pairwise
from math import gcd, lcm

from shardline_checkpoint.errors import SetupError

_EDGE = 64  # a cut between multiples of this would keep the CPU kernels from their fastest forms
_PAIR = 32  # outputs that those kernels compute together


@dataclass(frozen=True)
class HeadShare:
    heads: range
    kv_heads: range


def split(length: int, parts: int, group_size: int = 1) -> list[range]:
    """Cut between a weight format's groups, unless that would leave a part empty."""
    return _split(length, parts, lcm(_EDGE, group_size))


def split_outputs(length: int, parts: int) -> list[range]:
    """Where no matrix's inputs are cut to match."""
    return _split(length, parts, _PAIR)


def _split(length: int, parts: int, unit: int) -> list[range]:
    if length < parts:
        raise SetupError(
            f"A dimension of {length} cannot be split over {parts} shards. Lower --num-shard."
        )
    if length // unit < parts:
        unit = 1
    each, spare = divmod(length // unit, parts)
    starts = [(part * each + min(part, spare)) * unit for part in range(parts)]
    return [range(start, stop) for start, stop in pairwise([*starts, length])]


def split_heads(
    heads: int, kv_heads: int, head_size: int, ranks: int, group_size: int = 1
) -> list[HeadShare]:
    """Give each rank whole groups of heads, or part of one group and a copy of its KV head."""
    if ranks > heads:
        raise SetupError(
            f"The model has {heads} attention heads, too few for {ranks} shards. "
            f"Set --num-shard to {heads} or less."
        )
    group, edge = heads // kv_heads, lcm(_EDGE, group_size)
    if ranks <= kv_heads:
        shares = _split(kv_heads, ranks, edge // gcd(edge, group * head_size))
        return [HeadShare(scaled(share, group), share) for share in shares]
    return [
        HeadShare(shifted(share, kv_head * group), range(kv_head, kv_head + 1))
        for kv_head, holders in enumerate(_split(ranks, kv_heads, 1))
        for share in _split(group, len(holders), edge // gcd(edge, head_size))
    ]


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def shifted(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)


def as_slice(span: range, per: int = 1) -> slice:
    return slice(span.start // per, span.stop // per)
