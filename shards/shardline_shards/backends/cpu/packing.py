"""Weights in the layouts that the kernels read (csrc/kernels/formats.h)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from shardline_checkpoint.packing import PackedLayout
from shardline_shards import _kernels
from shardline_shards.backends.cpu.memory import Arena
from shardline_shards.backends.packed import Packed, Stacked, Weight

PANEL = 16  # outputs in a panel, and tokens in a cache block
_SCALE_BLOCK = 64  # inputs to a scale, where the kernels read one
_WEIGHTS_AT_ONCE = 1 << 18  # packing needs little memory beside its result, and stays in cache
_FOUR_BIT = PackedLayout(bits=4, values="codebook", group_size=_SCALE_BLOCK)
_INT8 = PackedLayout(bits=8, zero=128)

FLOAT_FORMATS = {
    torch.float32: _kernels.Format.float32,
    torch.bfloat16: _kernels.Format.bfloat16,
    torch.float16: _kernels.Format.float16,
}


@dataclass(frozen=True)
class PackedMatrix:
    handle: _kernels.Matrix
    outputs: int  # after gating
    inputs: int
    is_table: bool  # its rows can be looked up
    held: tuple[Tensor, ...]  # what the handle points into


@contextmanager
def _one_thread() -> Iterator[None]:
    """Packing is many small operations. On a busy machine, each that torch shares among threads
    waits for a time slice, and loading takes ten times as long.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@_one_thread()
def pack(
    weight: Weight,
    bias: Tensor | None,
    gated: bool,
    dtype: torch.dtype,
    arena: Arena,
    kernels: _kernels.Kernels,
) -> PackedMatrix:
    if isinstance(weight, Stacked) and any(isinstance(part, Tensor) for part in weight.parts):
        weight = weight.unpack()
    rows, inputs = weight.shape
    if gated and rows % 2:
        raise ValueError(f"a gated matrix needs an even number of rows, not {rows}")
    if bias is not None and bias.shape != (rows,):
        raise ValueError(f"a matrix of {rows} rows cannot have a bias of shape {tuple(bias.shape)}")
    order = _row_order(rows, gated)
    scales = codebook = None
    # Fixed point rounds activations to 16 bits, which only a 16-bit --dtype allows.
    fixed = kernels.has_fixed_point and dtype != torch.float32
    if isinstance(weight, Packed) and weight.layout == _FOUR_BIT:
        assert weight.codebook is not None
        fixed = fixed and bool(weight.codebook.abs().max() <= 1)
        form = _kernels.Format.fixed_four_bit if fixed else _kernels.Format.four_bit
        if inputs != weight.scales.shape[1] * _SCALE_BLOCK:
            raise ValueError(f"4-bit rows of {inputs} weights are not whole blocks with one scale")
        panels = _fill(arena, order, inputs, lambda part: _four_bit_panels(weight, part))
        codebook = weight.codebook.to(torch.float32, copy=True)
    elif isinstance(weight, Packed) and weight.layout == _INT8:
        form = _kernels.Format.int8
        panels = _fill(arena, order, inputs, lambda part: _panels(weight.codes[part] ^ 128))
        scales = weight.scales[order, 0]
    elif not isinstance(weight, Tensor):
        raise TypeError(f"the kernels have no product for {getattr(weight, 'layout', 'parts')}")
    elif fixed and dtype == torch.bfloat16 and inputs % _SCALE_BLOCK == 0:
        form = _kernels.Format.fixed_bfloat16
        panels = _fill(arena, order, inputs, partial(_fixed_panels, kernels, weight))
    else:
        form = FLOAT_FORMATS[dtype]
        panels = _fill(arena, order, inputs, lambda part: _float_panels(weight, part, dtype))

    bias = None if bias is None else bias.float()[order]
    parts = (panels, bias, scales, codebook)
    outputs = rows // 2 if gated else rows
    handle = _kernels.Matrix(form, outputs, inputs, gated, *map(address, parts))
    held = tuple(part for part in parts if part is not None)
    return PackedMatrix(handle, outputs, inputs, isinstance(weight, Tensor) and not gated, held)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _row_order(rows: int, gated: bool) -> Tensor:
    """The source row of each packed output. Padding repeats row 0; its results are dropped."""
    halves = torch.arange(rows).view(2 if gated else 1, rows // 2 if gated else rows)
    halves = functional.pad(halves, (0, -halves.shape[1] % (PANEL if gated else 2 * PANEL)))
    return halves.view(len(halves), halves.shape[1] // PANEL, PANEL).transpose(0, 1).flatten()


def _fill(arena: Arena, order: Tensor, inputs: int, lay_out: Callable[[Tensor], Tensor]) -> Tensor:
    """Copy `lay_out(rows)`, which has one entry for each panel, into the arena a slab at a time."""
    if inputs == 0 or len(order) == 0:
        return arena.take(0)
    at_once = max(1, _WEIGHTS_AT_ONCE // (inputs * PANEL))
    slabs = map(lay_out, order.split(at_once * PANEL))
    first, panels = next(slabs), len(order) // PANEL
    packed = arena.take(panels * first[0].nbytes).view(first.dtype).view(panels, *first.shape[1:])
    for place, slab in zip(packed.split(at_once), chain([first], slabs), strict=True):
        place.copy_(slab)
    return packed


def _panels(rows: Tensor) -> Tensor:
    """[panels * 16, inputs] as [panels, inputs, 16]."""
    return rows.view(-1, PANEL, rows.shape[1]).transpose(1, 2)


def _float_panels(weight: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bfloat16:  # outputs i and i + 8 are neighbours
        rows = rows.view(-1, 2, PANEL // 2).transpose(1, 2).flatten()
    return _panels(weight.detach().index_select(0, rows).to(dtype))


def _fixed_panels(kernels: _kernels.Kernels, weight: Tensor, rows: Tensor) -> Tensor:
    """uint8 [panels, blocks, 12 bits for each weight + 16 bfloat16 scales]."""
    source = weight.detach().index_select(0, rows).bfloat16().contiguous()
    panels, inputs = len(rows) // PANEL, source.shape[1]
    block_bytes = PANEL * (_SCALE_BLOCK * 12 // 8 + 2)
    out = torch.empty(panels, inputs // _SCALE_BLOCK, block_bytes, dtype=torch.uint8)
    kernels.pack_fixed_bfloat16(source.data_ptr(), panels, inputs, out.data_ptr())
    return out


def _four_bit_panels(weight: Packed, rows: Tensor) -> Tensor:
    """uint8 [panels, blocks, 512 bytes of codes + 16 float32 scales]."""
    panels, blocks = len(rows) // PANEL, weight.scales.shape[1]
    # A step is four inputs, held in two source bytes; output 8 * c + 4 * a + d is at [c, a, d].
    source = weight.codes.index_select(0, rows).view(panels, 2, 2, 4, -1, 2)
    early, late = source.unbind(-1)
    odd, even = (early >> 4) | (late & 0xF0), (early & 0x0F) | (late << 4)
    codes = torch.stack([even, odd])  # [b, panel, c, a, d, step]
    codes = codes.permute(1, 5, 3, 0, 2, 4).reshape(panels, blocks, -1)
    scales = _panels(weight.scales[rows].float()).contiguous().view(torch.uint8)
    return torch.cat([codes, scales], dim=-1)
