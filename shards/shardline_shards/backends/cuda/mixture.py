"""Runs each row through its experts. Nothing that the host does depends on the routes.

The grouped product is `matmul`'s, with a tile of rows taken from one expert's choices. Experts stay
where they were loaded: a table gives each one's distance from the first, so that none is copied
and one launch serves all that share a layout.
"""

# Kernels are in Triton's language, where an annotation is a directive to the compiler.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shards.backends.cuda import rowwise
from shardline_shards.backends.cuda.float8 import rounded
from shardline_shards.backends.cuda.matmul import (
    OPTIONS,
    TILE_BYTES,
    TILE_OUTPUTS,
    TILE_ROWS,
    Operands,
    Tiling,
    prepare,
    tile_sums,
)
from shardline_shards.backends.cuda.routing import sort_choices
from shardline_shards.backends.mixture import Experts, Routes
from shardline_shards.backends.reference import ReferenceMatrix

_COLUMNS_AT_ONCE = 1024
_ALIGNMENT = tl.constexpr(16)  # of a distance, in items, which lets loads be wide
_DISTANCES = tl.constexpr(len(Operands._fields) + 1)  # the last is the bias's


@dataclass(frozen=True)
class _Launch:
    """The same part of some experts' matrices."""

    operands: Operands  # the first expert's. Its codes stand in for what the layout does not have.
    bias: Tensor | None
    tiling: Tiling
    first_output: int
    outputs: int
    members: Tensor  # int32 [experts of this launch]
    distances: Tensor  # int64 [experts of this launch, _DISTANCES]


@dataclass(frozen=True)
class BoundExperts:
    ups: list[_Launch]
    downs: list[_Launch]
    held: Experts  # what the distances lead to


def bind(experts: Experts, dtype: torch.dtype, float8: bool) -> BoundExperts:
    ups, downs = (_launches(each, dtype, float8) for each in (experts.ups, experts.downs))
    return BoundExperts(ups, downs, experts)


def mix(x: Tensor, experts: BoundExperts, routes: Routes) -> Tensor:
    held, chosen, width = experts.held, routes.experts.shape[1], x.shape[1]
    before, after = (routes.weights, None) if held.scales_inputs else (None, routes.weights)
    order, bounds = sort_choices(routes.experts, len(held.ups))
    hidden = _product(x, experts.ups, order, bounds, chosen, before)
    hidden = rowwise.activate(hidden, held.activation, held.ups[0].gated)
    terms, out = _product(hidden, experts.downs, order, bounds, 1, None), torch.empty_like(x)
    _add_terms[len(x), triton.cdiv(width, _COLUMNS_AT_ONCE)](
        terms, routes.experts, after, out, len(held.ups), chosen, width, _COLUMNS_AT_ONCE
    )
    return out


def add_gated(x: Tensor, y: Tensor, gate: Tensor | None) -> Tensor:
    (rows, width), out = x.shape, torch.empty_like(x)
    _add_gated[rows, triton.cdiv(width, _COLUMNS_AT_ONCE)](x, y, gate, out, width, _COLUMNS_AT_ONCE)
    return out


def _launches(
    matrices: Sequence[ReferenceMatrix], dtype: torch.dtype, float8: bool
) -> list[_Launch]:
    alike: dict[tuple[Tiling, int, int, bool], dict[int, list[Tensor]]] = defaultdict(dict)
    for number, matrix in enumerate(matrices):
        first = 0
        for part in matrix.parts:
            operands, tiling = prepare(part, TILE_BYTES // dtype.itemsize, float8)
            tensors = [operands.codes if t is None else t for t in (*operands, matrix.bias)]
            alike[tiling, first, part.shape[0], matrix.bias is not None][number] = tensors
            first += part.shape[0]
    launches = []
    for (tiling, first, outputs, biased), members in alike.items():
        *tensors, bias = origins = next(iter(members.values()))
        distances = [list(map(_distance, origins, own)) for own in members.values()]
        tables = (
            torch.tensor(list(members), dtype=torch.int32, device=bias.device),
            torch.tensor(distances, dtype=torch.int64, device=bias.device),
        )
        own_bias = bias if biased else None
        launches.append(_Launch(Operands(*tensors), own_bias, tiling, first, outputs, *tables))
    return launches


def _distance(origin: Tensor, tensor: Tensor) -> int:
    apart = tensor.data_ptr() - origin.data_ptr()
    if apart % (origin.itemsize * _ALIGNMENT.value):
        raise ValueError("an expert's tensors must each begin an allocation")
    return apart // origin.itemsize


def _product(
    x: Tensor,
    launches: list[_Launch],
    order: Tensor,
    bounds: Tensor,
    choices_of_row: int,
    factors: Tensor | None,
) -> Tensor:
    """A row for each choice: `factor * x @ weight.T + bias`, with its own expert's matrix."""
    out = x.new_empty(len(order), max(each.first_output + each.outputs for each in launches))
    for each in launches:
        count = len(each.members)
        most_tiles = min(len(order), len(order) // TILE_ROWS + count)
        _grouped_product[most_tiles, triton.cdiv(each.outputs, TILE_OUTPUTS)](
            rounded(x) if each.tiling.float8 else x,
            *(out, order, bounds, factors, each.members, each.distances, each.bias),
            *(each.operands, each.tiling, count, triton.next_power_of_2(len(bounds))),
            *(choices_of_row, each.first_output, each.outputs, out.shape[1]),
            *(TILE_ROWS, TILE_OUTPUTS),
            **OPTIONS,
        )
    return out


@triton.jit(do_not_specialize=["count", "choices_of_row"])
def _grouped_product(
    x,
    out,
    order,
    bounds,
    factors,
    members,
    distances,
    bias,
    first,
    tiling: tl.constexpr,
    count,
    padded_count: tl.constexpr,
    choices_of_row,
    first_output,
    outputs,
    out_width,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
):
    """The grid is (tiles, outputs). Each expert has the tiles that it needs; the rest are idle."""
    tile, places = tl.program_id(0), tl.arange(0, padded_count)
    experts = tl.load(members + places, places < count, 0)
    starts, ends = tl.load(bounds + 2 * experts), tl.load(bounds + 2 * experts + 1)
    tiles = tl.where(places < count, (ends - starts + tile_rows - 1) // tile_rows, 0)
    passed = tl.cumsum(tiles, 0) <= tile
    place = tl.sum(passed.to(tl.int32))
    if place < count:
        expert = tl.load(members + place)
        own_tile = tile - tl.sum(tl.where(passed, tiles, 0))
        start = tl.load(bounds + 2 * expert) + own_tile * tile_rows
        cells = (start + tl.arange(0, tile_rows))[:, None]
        present = cells < tl.load(bounds + 2 * expert + 1)
        choices = tl.load(order + cells, present, 0).to(tl.int64)
        own = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
        held = tl.minimum(own, outputs - 1).to(tl.int64)
        apart = distances + place * _DISTANCES
        matrix = Operands(
            _moved(first.codes, apart),
            _moved(first.scales, apart + 1),
            _moved(first.high_codes, apart + 2),
            _moved(first.zeros, apart + 3),
            _moved(first.minimums, apart + 4),
            _moved(first.super_scales, apart + 5),
            _moved(first.super_minimums, apart + 6),
            _moved(first.codebook, apart + 7),
            _moved(first.group_index, apart + 8),
        )
        sums = tile_sums(x, choices // choices_of_row, present, matrix, held, tiling)
        if factors is not None:
            sums *= tl.load(factors + choices)
        if bias is not None:
            sums += tl.load(_moved(bias, apart + 9) + first_output + held).to(tl.float32)[None, :]
        targets = out + choices * out_width + first_output + own[None, :]
        tl.store(targets, sums, present & (own[None, :] < outputs))


@triton.jit
def _moved(origin, distance):
    return origin + tl.multiple_of(tl.load(distance), _ALIGNMENT)


@triton.jit(do_not_specialize=["chosen"])
def _add_terms(
    terms,
    experts,
    weights,
    out,
    count: tl.constexpr,
    chosen,
    width: tl.constexpr,
    at_once: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * at_once + tl.arange(0, at_once)
    inside = columns < width
    total = tl.zeros([at_once], tl.float32)
    for place in range(chosen):
        choice = row * chosen + place
        expert = tl.load(experts + choice)
        computed = inside & (expert >= 0) & (expert < count)
        term = tl.load(terms + choice * width + columns, computed, 0.0).to(tl.float32)
        if weights is not None:
            term *= tl.load(weights + choice)
        total += term
    tl.store(out + row * width + columns, total, inside)


@triton.jit
def _add_gated(x, y, gate, out, width: tl.constexpr, at_once: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * at_once + tl.arange(0, at_once)
    cells, inside = row * width + columns, columns < width
    term = tl.load(y + cells, inside, 0.0).to(tl.float32)
    if gate is not None:
        term *= tl.sigmoid(tl.load(gate + row).to(tl.float32))
    tl.store(out + cells, tl.load(x + cells, inside, 0.0).to(tl.float32) + term, inside)
