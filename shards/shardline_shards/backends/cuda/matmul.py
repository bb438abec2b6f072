"""Products with packed matrices, and lookups in them. Weights are unpacked a tile at a time.

The tiles are the same for any number of rows, and one program sums all of an output's inputs, in
order. A row's result therefore does not depend on the other rows.

With `float8`, FP8 weights go to the tensor cores as they are, beside activations that are rounded
to match. Scales are applied to each tile's sum. Unless `exact`, many rows then take wider tiles.
"""

# Kernels are in Triton's language, where an annotation is a directive to the compiler.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_checkpoint.packing import PLANES, PackedLayout
from shardline_shards.backends.cuda.float8 import SCALED_TOGETHER, as_operand, rounded, widen
from shardline_shards.backends.packed import Part

# With no split along the inputs, narrow tiles are what spreads a decode over the card.
TILE_ROWS, TILE_OUTPUTS = 64, 32
FLOAT8_TILE_OUTPUTS = 128
TILE_BYTES = 256  # of one row's activations
# Unless it is given every register, ptxas may spill some to fit more programs on a chip.
OPTIONS = {"num_warps": 4, "num_stages": 3, "maxnreg": 255}
_LOOKUP_INPUTS = 512


class Operands(NamedTuple):
    """A `Packed`'s tensors. An unquantised part is its own `codes`."""

    codes: Tensor
    scales: Tensor | None = None
    high_codes: Tensor | None = None
    zeros: Tensor | None = None
    minimums: Tensor | None = None
    super_scales: Tensor | None = None
    super_minimums: Tensor | None = None
    codebook: Tensor | None = None
    group_index: Tensor | None = None


@dataclass(frozen=True)
class Tiling:
    """What a kernel is compiled for."""

    inputs: int
    width: int  # inputs in a tile
    layout: PackedLayout | None = None
    low_bits: int = 0
    high_bits: int = 0
    group_size: int = 0
    groups: int = 0  # in a row
    super_size: int = 0
    supers: int = 0
    run: int = 0  # inputs of a tile that are sure to be in one group
    float8: bool = False  # x is what `rounded` makes of the activations


def product(
    x: Tensor,
    parts: Sequence[Part],
    bias: Tensor | None,
    dtype: torch.dtype | None = None,
    float8: bool = False,
    exact: bool = False,
) -> Tensor:
    """`x @ weight.T + bias`. Each part fills its own columns of the result."""
    out, first = x.new_empty(len(x), sum(part.shape[0] for part in parts), dtype=dtype), 0
    for part in parts:
        operands, tiling = prepare(part, TILE_BYTES // x.itemsize, float8)
        is_wide = tiling.float8 and len(x) > TILE_ROWS and not exact
        outputs, tile_outputs = part.shape[0], FLOAT8_TILE_OUTPUTS if is_wide else TILE_OUTPUTS
        grid = triton.cdiv(len(x), TILE_ROWS), triton.cdiv(outputs, tile_outputs)
        sizes = len(x), first, outputs, out.shape[1], TILE_ROWS, tile_outputs
        _product[grid](
            rounded(x) if tiling.float8 else x, out, bias, operands, tiling, *sizes, **OPTIONS
        )
        first += outputs
    return out


def product_by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Each head's columns of `x`, times its own matrix of [heads, outputs, inputs]."""
    heads, outputs, inputs = matrices.shape
    out = x.new_empty(len(x), heads * outputs)
    grid = triton.cdiv(len(x), TILE_ROWS), triton.cdiv(outputs, TILE_OUTPUTS), heads
    tiling, sizes = Tiling(inputs, TILE_BYTES // x.itemsize), (outputs, TILE_ROWS, TILE_OUTPUTS)
    _product_by_head[grid](x, out, Operands(matrices), tiling, len(x), *sizes, **OPTIONS)
    return out


def look_up(ids: Tensor, parts: Sequence[Part], first_id: int, dtype: torch.dtype) -> Tensor:
    """Row `id - first_id`, or zeros where there is no such row."""
    out = ids.new_zeros(len(ids), parts[0].shape[1], dtype=dtype)
    for part in parts:
        operands, tiling = prepare(part, _LOOKUP_INPUTS)
        grid = len(ids), triton.cdiv(tiling.inputs, tiling.width)
        _look_up[grid](ids.contiguous(), out, operands, tiling, first_id, part.shape[0])
        first_id += part.shape[0]
    return out


def multiplies_as_float8(layout: PackedLayout) -> bool:
    """A tile's inputs must share one scale."""
    whole_tiles = (layout.group_size or 0) % SCALED_TOGETHER == 0 and not layout.indexed_groups
    return layout.values == "float8_e4m3fn" and whole_tiles and not layout.has_minimums


def prepare(part: Part, width: int, float8: bool = False) -> tuple[Operands, Tiling]:
    inputs = part.shape[1]
    if isinstance(part, Tensor):
        return Operands(part), Tiling(inputs, width)
    layout = part.layout
    if layout.indexed_groups or layout.values == "codebook":  # a lookup a weight takes registers
        width //= 2
    if float8 := float8 and multiplies_as_float8(layout):
        width = SCALED_TOGETHER
    whole_row = triton.cdiv(inputs, width) * width
    group_size, super_size = layout.group_size or whole_row, layout.super_size or whole_row
    tiling = Tiling(
        inputs,
        width,
        layout,
        *PLANES[layout.bits],
        group_size=group_size,
        groups=layout.groups(inputs),
        super_size=super_size,
        supers=triton.cdiv(inputs, super_size),
        run=1 if layout.indexed_groups else gcd(group_size, width),
        float8=float8,
    )
    return Operands(**{name: as_operand(t) for name, t in part.tensors().items()}), tiling


@triton.jit(do_not_specialize=["rows"])
def _product(
    x,
    out,
    bias,
    matrix,
    tiling: tl.constexpr,
    rows,
    first_output,
    outputs,
    out_width,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
):
    """The grid is (rows, outputs), so programs that run together read the same weights."""
    tokens = (tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows))[:, None]
    own = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    held = tl.minimum(own, outputs - 1).to(tl.int64)
    sums = tile_sums(x, tokens, tokens < rows, matrix, held, tiling)
    if bias is not None:
        sums += tl.load(bias + first_output + held).to(tl.float32)[None, :]
    cells = tokens * out_width + first_output + own[None, :]
    tl.store(out + cells, sums, (tokens < rows) & (own[None, :] < outputs))


@triton.jit(do_not_specialize=["rows"])
def _product_by_head(
    x,
    out,
    matrix,
    tiling: tl.constexpr,
    rows,
    outputs,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
):
    """The grid is (rows, outputs, head). Both `x` and `out` are taken as [rows * heads, width]."""
    tokens = (tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows))[:, None]
    head, own = tl.program_id(2), tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    pairs = tokens * tl.num_programs(2) + head
    held = head * outputs + tl.minimum(own, outputs - 1).to(tl.int64)
    sums = tile_sums(x, pairs, tokens < rows, matrix, held, tiling)
    tl.store(out + pairs * outputs + own[None, :], sums, (tokens < rows) & (own[None, :] < outputs))


@triton.jit
def tile_sums(x, tokens, present, matrix, outputs, tiling: tl.constexpr):
    """float32 [tokens, outputs], for a column of rows of x. Those not `present` give zeros."""
    sums = tl.zeros([tokens.shape[0], outputs.shape[0]], tl.float32)
    for start in range(0, tiling.inputs, tiling.width):
        columns = (start + tl.arange(0, tiling.width))[None, :]
        inside = present & (columns < tiling.inputs)
        if tiling.float8:
            sums += _float8_sums(x, tokens, present, matrix, outputs, start, tiling)
        else:
            activations = tl.load(x + tokens * tiling.inputs + columns, inside, 0.0)
            weights = _weights(matrix, outputs[:, None], start, tiling).to(activations.dtype)
            sums = tl.dot(activations, tl.trans(weights), sums, input_precision="ieee")
    return sums


@triton.jit
def _float8_sums(x, tokens, present, matrix, outputs, start, tiling: tl.constexpr):
    """Of one tile. Hopper keeps too few bits of such a sum for it to run on through the next."""
    codes, scales = x
    columns = (start + tl.arange(0, tiling.width))[None, :]
    float8: tl.constexpr = tl.pointer_type(tl.float8e4nv)
    inside = columns < tiling.inputs
    activations = tl.load(
        codes.to(float8) + tokens * tiling.inputs + columns, present & inside, 0.0
    )
    weights = tl.load(
        matrix.codes.to(float8) + outputs[:, None] * tiling.inputs + columns, inside, 0.0
    )
    tiles: tl.constexpr = (tiling.inputs + tiling.width - 1) // tiling.width
    of_rows = tl.load(scales + tokens * tiles + start // tiling.width, present, 0.0)
    first = start + tl.zeros([1, 1], tl.int32)
    of_outputs, _ = _factors(
        matrix, outputs[None, :], first // tiling.group_size, first // tiling.super_size, tiling
    )
    return tl.dot(activations, tl.trans(weights)) * of_rows * of_outputs


@triton.jit(do_not_specialize=["first_id", "outputs"])
def _look_up(ids, out, matrix, tiling: tl.constexpr, first_id, outputs):
    """The grid is (token, inputs). It writes only the tokens whose rows the part has."""
    token, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * tiling.width
    row = tl.load(ids + token).to(tl.int64) - first_id
    if (row >= 0) & (row < outputs):
        columns = (start + tl.arange(0, tiling.width))[None, :]
        weights = _weights(matrix, row + tl.zeros([1, 1], tl.int64), start, tiling)
        tl.store(out + token * tiling.inputs + columns, weights, columns < tiling.inputs)


@triton.jit
def _weights(matrix, outputs, start, tiling: tl.constexpr):
    """The tile that begins at input `start`, for a column of outputs. Past a row's end it is 0."""
    columns = (start + tl.arange(0, tiling.width))[None, :]
    if tiling.layout is None:
        weights = _load(matrix.codes, outputs, columns, tiling.inputs)
    else:
        weights = _unpack(matrix, outputs, start, tiling)
        if tiling.inputs % tiling.width:
            weights = tl.where(columns < tiling.inputs, weights, 0.0)
    return weights


@triton.jit
def _unpack(matrix, outputs, start, tiling: tl.constexpr):
    """As `Packed.unpack`. What the layout does not have is compiled away."""
    codes = _codes(matrix.codes, outputs, start, tiling.low_bits, tiling)
    if tiling.high_bits:
        high = _codes(matrix.high_codes, outputs, start, tiling.high_bits, tiling)
        codes |= high << tiling.low_bits
    firsts = (start + tl.arange(0, tiling.width // tiling.run) * tiling.run)[None, :]  # of each run
    if tiling.layout.indexed_groups:
        groups = _load(matrix.group_index, 0, firsts, tiling.inputs)
    else:
        groups = firsts // tiling.group_size

    if tiling.layout.values == "codebook":
        # Through shared memory. A load for each weight would become as many asynchronous copies.
        codebook = tl.load(matrix.codebook + tl.arange(0, 1 << tiling.layout.bits))
        listed = tl.reshape(codes, [codes.shape[0] * tiling.width])
        values = tl.reshape(tl.gather(codebook, listed, 0), codes.shape)
    elif tiling.layout.values != "integer":
        values = widen(codes, tl.constexpr(tiling.layout.values)).to(tl.float32)
    elif tiling.layout.has_zeros:
        zeros = _load(matrix.zeros, outputs, groups, tiling.groups)
        values = _whole(codes) - _repeat(_whole(zeros), tiling.run)
    else:
        values = _whole(codes) - (2.0**23 + tiling.layout.zero)

    scales, minimums = _factors(matrix, outputs, groups, firsts // tiling.super_size, tiling)
    weights = values * _repeat(scales, tiling.run)
    if tiling.layout.has_minimums:
        weights += _repeat(minimums, tiling.run)
    return weights


@triton.jit
def _factors(matrix, outputs, groups, supers, tiling: tl.constexpr):
    """As `Packed.group_factors`. In a layout with no minimums, the second means nothing."""
    scales = _load(matrix.scales, outputs, groups, tiling.groups)
    minimums = scales
    if tiling.layout.scale_type == "uint4":
        scales, minimums = scales & 15, scales >> 4
    elif tiling.layout.has_minimums:
        minimums = _load(matrix.minimums, outputs, groups, tiling.groups)
    scales = widen(scales, tl.constexpr(tiling.layout.scale_type)).to(tl.float32)
    minimums = widen(minimums, tl.constexpr(tiling.layout.scale_type)).to(tl.float32)
    if tiling.layout.super_type is not None:
        outer = _load(matrix.super_scales, outputs, supers, tiling.supers).to(tl.float32)
        scales = tl.div_rn(scales, outer) if tiling.layout.super_divides else scales * outer
        if tiling.layout.has_minimums:
            minimums *= _load(matrix.super_minimums, outputs, supers, tiling.supers).to(tl.float32)
    return scales, minimums


@triton.jit
def _codes(packed, outputs, start, bits: tl.constexpr, tiling: tl.constexpr):
    """int32 [outputs, width], with one code in each."""
    each: tl.constexpr = 8 // bits
    places = start // each + tl.arange(0, tiling.width // each)[None, :]
    codes = _load(packed, outputs, places, (tiling.inputs + each - 1) // each).to(tl.int32)
    for halving in tl.static_range(3):
        if 4 >> halving >= bits:
            codes = tl.interleave(codes & (1 << (4 >> halving)) - 1, codes >> (4 >> halving))
    return codes


@triton.jit
def _load(table, rows, columns, length: tl.constexpr):
    return tl.load(table + rows * length + columns, columns < length, 0)


@triton.jit
def _whole(codes):
    """2 ** 23 + code, in float32. A GPU sets bits several times faster than it converts."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _repeat(x, times: tl.constexpr):
    spread = tl.broadcast_to(x[:, :, None], [x.shape[0], x.shape[1], times])
    return tl.reshape(spread, [x.shape[0], x.shape[1] * times])
