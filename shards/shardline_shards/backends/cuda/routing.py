"""Chooses each row's experts, and sorts the choices by expert. A choice is a cell of `Routes`."""

# Kernels are in Triton's language, where an annotation is a directive to the compiler.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shards.backends.mixture import Router, Routes

_CHOICES_AT_ONCE = 1024
_LEAST = tl.constexpr(-1e38)  # of the keys, so that any two add up to more than an excluded one
_EXCLUDED = tl.constexpr(float("-inf"))


def route(logits: Tensor, router: Router) -> Routes:
    routing = router.routing
    shape = len(logits), routing.chosen
    routes = Routes(logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape))
    groups = routing.groups if routing.has_groups else 1
    sizes = groups, routing.count // groups, routing.chosen
    _route[(len(logits),)](
        logits,
        *routes,
        router.correction,
        router.scales,
        routing,
        *sizes,
        *map(triton.next_power_of_2, sizes),
        num_warps=1,
    )
    return routes


def sort_choices(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The choices in the order of their experts, and where each expert's begin and end."""
    order, bounds = experts.new_empty(experts.numel()), experts.new_empty(count, 2)
    _sort_choices[(count,)](experts, order, bounds, experts.numel(), _CHOICES_AT_ONCE)
    return order, bounds


@triton.jit
def _route(
    source,
    experts,
    weights,
    correction,
    scales,
    routing: tl.constexpr,
    groups: tl.constexpr,
    size: tl.constexpr,
    chosen: tl.constexpr,
    padded_groups: tl.constexpr,
    padded_size: tl.constexpr,
    padded_chosen: tl.constexpr,
):
    """One row, whose experts lie in a tile of [groups, size]."""
    row = tl.program_id(0).to(tl.int64)
    group, member = tl.arange(0, padded_groups)[:, None], tl.arange(0, padded_size)[None, :]
    inside, numbers = (group < groups) & (member < size), group * size + member
    logits = tl.load(source + row * routing.count + numbers, inside, _EXCLUDED)
    if routing.sigmoid:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    if correction is not None:
        keys = scores + tl.load(correction + numbers, inside, 0.0)
    elif groups > 1:
        keys = scores
    else:
        keys = logits  # they keep an order that saturated scores lose
    keys = tl.where(inside, tl.where(keys > _LEAST, keys, _LEAST), _EXCLUDED)  # NaN is the least
    if groups > 1:
        keys = tl.where(_group_ranks(keys, member) < routing.chosen_groups, keys, _EXCLUDED)

    places = tl.arange(0, padded_chosen)
    found, shares = tl.zeros([padded_chosen], tl.int32), tl.zeros([padded_chosen], tl.float32)
    for place in range(chosen):
        best = tl.min(tl.where(keys == tl.max(keys), numbers, routing.count - 1))
        taken = inside & (numbers == best)
        found = tl.where(places == place, best, found)
        shares = tl.where(places == place, tl.sum(tl.where(taken, scores, 0.0)), shares)
        keys = tl.where(taken, _EXCLUDED, keys)
    if routing.renormalize:
        shares /= tl.sum(shares) + 1e-20
    shares *= routing.scale
    if scales is not None:
        shares *= tl.load(scales + found)
    tl.store(experts + row * chosen + places, found, places < chosen)
    tl.store(weights + row * chosen + places, shares, places < chosen)


@triton.jit
def _group_ranks(keys, member):
    """For each row of keys, how many rows are better by their two best."""
    first = tl.max(keys, 1)[:, None]
    place = tl.min(tl.where(keys == first, member, keys.shape[1]), 1)[:, None]
    totals = tl.max(keys, 1) + tl.max(tl.where(member == place, _EXCLUDED, keys), 1)
    own, other = totals[:, None], totals[None, :]
    numbers = tl.arange(0, keys.shape[0])
    better = (other > own) | ((other == own) & (numbers[None, :] < numbers[:, None]))
    return tl.sum(better.to(tl.int32), 1)[:, None]


@triton.jit(do_not_specialize=["total"])
def _sort_choices(experts, order, bounds, total, at_once: tl.constexpr):
    """One expert: it counts the choices that go before its own, and then lists those."""
    expert = tl.program_id(0)
    end = 0
    for start in range(0, total, at_once):
        cells = start + tl.arange(0, at_once)
        end += tl.sum((tl.load(experts + cells, cells < total, expert) < expert).to(tl.int32))
    tl.store(bounds + 2 * expert, end)
    for start in range(0, total, at_once):
        cells = start + tl.arange(0, at_once)
        own = tl.load(experts + cells, cells < total, -1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), 0) - 1, cells, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(bounds + 2 * expert + 1, end)
