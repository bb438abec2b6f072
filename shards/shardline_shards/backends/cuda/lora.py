"""Adapters in two launches: every row's product with its `a`, and then with its `b`.

A program takes one tile of rows and one slot, and ends at once if no row of the tile has that
slot. So nothing is sorted, the grid follows from the shapes alone, and a graph can capture it.
One program sums all of an output's inputs, so a row's result does not depend on the other rows.
"""

# Kernels are in Triton's language, where an annotation is a directive to the compiler.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_checkpoint.adapters.targets import RANK_STEP
from shardline_shards.backends.base import Activation
from shardline_shards.backends.cuda import rowwise
from shardline_shards.backends.lora import LoraShape
from shardline_shards.backends.reference_lora import ReferenceLora

_TILE_ROWS, _TILE_INPUTS, _TILE_OUTPUTS = 32, 128, 128


class CudaLora(ReferenceLora):
    def __init__(self, shape: LoraShape, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(shape, device, dtype, rowwise.activate)
        starts = list(accumulate(shape.heights, initial=0))
        self._starts = torch.tensor(starts, dtype=torch.int32, device=device)

    def add(self, x: Tensor, y: Tensor, slots: Tensor, activation: Activation | None) -> Tensor:
        shape, rows, pieces = self.shape, len(x), len(self.shape.heights)
        shrunk = x.new_empty(rows, pieces, shape.rank)
        tiles, entries = triton.cdiv(rows, _TILE_ROWS), shape.slots * pieces
        shared = slots, self.ranks, rows, pieces, shape.rank, RANK_STEP, _TILE_ROWS
        _shrink[tiles, entries, shape.rank // RANK_STEP](
            x, self.a, self.scales, shrunk, shape.inputs, _TILE_INPUTS, *shared
        )
        _expand[tiles, entries, triton.cdiv(max(shape.heights), _TILE_OUTPUTS)](
            shrunk, self.b, self._starts, y, y.shape[1], _TILE_OUTPUTS, *shared
        )
        return self.finish(y, activation, shape.gated) if activation or shape.gated else y


@triton.jit
def _own_rows(slots, rows, pieces: tl.constexpr, tile_rows: tl.constexpr):
    """The program's rows, and which of them have its slot."""
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    return row, tl.load(slots + row, mask=row < rows, other=-1) == tl.program_id(1) // pieces


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    x,
    a,
    scales,
    shrunk,
    inputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    slots,
    ranks,
    rows,
    pieces: tl.constexpr,
    most_rank: tl.constexpr,
    tile_rank: tl.constexpr,
    tile_rows: tl.constexpr,
):
    row, own = _own_rows(slots, rows, pieces, tile_rows)
    entry, first = tl.program_id(1).to(tl.int64), tl.program_id(2) * tile_rank
    if (tl.max(own.to(tl.int32)) > 0) & (first < tl.load(ranks + entry)):
        rank = first + tl.arange(0, tile_rank)
        total = tl.zeros((tile_rows, tile_rank), tl.float32)
        for start in range(0, inputs, tile_inputs):
            column = start + tl.arange(0, tile_inputs)
            inside = column < inputs
            place = x + row[:, None] * inputs + column[None, :]
            values = tl.load(place, mask=own[:, None] & inside[None, :], other=0.0)
            held = a + (entry * most_rank + rank[None, :]) * inputs + column[:, None]
            weights = tl.load(held, mask=inside[:, None], other=0.0)
            total = tl.dot(values, weights, total, input_precision="ieee")
        out = shrunk + (row[:, None] * pieces + entry % pieces) * most_rank + rank[None, :]
        tl.store(out, total * tl.load(scales + entry), mask=own[:, None])


@triton.jit(do_not_specialize=["rows"])
def _expand(
    shrunk,
    b,
    starts,
    y,
    outputs: tl.constexpr,
    tile_outputs: tl.constexpr,
    slots,
    ranks,
    rows,
    pieces: tl.constexpr,
    most_rank: tl.constexpr,
    tile_rank: tl.constexpr,
    tile_rows: tl.constexpr,
):
    row, own = _own_rows(slots, rows, pieces, tile_rows)
    entry = tl.program_id(1).to(tl.int64)
    slot, piece, own_rank = entry // pieces, entry % pieces, tl.load(ranks + entry)
    first = tl.load(starts + piece) + tl.program_id(2) * tile_outputs
    end = tl.load(starts + piece + 1)
    if (tl.max(own.to(tl.int32)) > 0) & (first < end) & (own_rank > 0):
        column = first + tl.arange(0, tile_outputs)
        inside = column < end
        total = tl.zeros((tile_rows, tile_outputs), tl.float32)
        for start in range(0, most_rank, tile_rank):
            rank = start + tl.arange(0, tile_rank)
            used = rank < own_rank  # `shrunk` is unwritten beyond it
            place = shrunk + (row[:, None] * pieces + piece) * most_rank + rank[None, :]
            values = tl.load(place, mask=own[:, None] & used[None, :], other=0.0)
            held = b + (slot * outputs + column[None, :]) * most_rank + rank[:, None]
            weights = tl.load(held, mask=inside[None, :] & (start < own_rank), other=0.0)
            total = tl.dot(values, weights, total, input_precision="ieee")
        out, mask = y + row[:, None] * outputs + column[None, :], own[:, None] & inside[None, :]
        tl.store(out, tl.load(out, mask=mask).to(tl.float32) + total, mask=mask)
