"""Weights in the layouts that the kernels read (csrc/kernels/formats.h)."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shardline_checkpoint.packing import PackedLayout
from shardline_checkpoint.split import split
from shardline_shards import _kernels
from shardline_shards.backends.cpu.grouped import lay_out_grouped
from shardline_shards.backends.cpu.memory import Arena
from shardline_shards.backends.cpu.panels import (
    PANEL,
    Panels,
    address,
    by_input,
    in_strip_order,
    row_order,
)
from shardline_shards.backends.packed import Packed, Part, Weight, parts_of

_SCALE_BLOCK = 64  # inputs to a scale, where the kernels read one
_WEIGHTS_AT_ONCE = 1 << 18  # packing needs little memory beside its result, and stays in cache
_SLABS_OF_A_THREAD = 16  # fewer are not worth starting it
_FOUR_BIT = PackedLayout(bits=4, values="codebook", group_size=_SCALE_BLOCK)
_INT8 = PackedLayout(bits=8, zero=128)

_FLOAT_FORMATS = {
    torch.float32: _kernels.Format.float32,
    torch.bfloat16: _kernels.Format.bfloat16,
    torch.float16: _kernels.Format.float16,
}


@dataclass(frozen=True)
class PackedMatrix:
    handle: _kernels.Stack
    outputs: int  # after gating
    inputs: int
    is_table: bool  # its rows can be looked up
    held: tuple[Tensor, ...]  # what the handle points into
    groupings: tuple[_kernels.Grouping | None, ...]  # and these too


@dataclass(frozen=True)
class Precision:
    """What products may round their activations to."""

    dtype: torch.dtype
    fixed: bool  # integers of 16 bits
    int8: bool  # or of 8, with coarse weights

    def rounds_to_int8(self, layout: PackedLayout) -> bool:
        """Not for finer weights, which would lose by it, nor for bitsandbytes' codebooks."""
        return self.fixed and self.int8 and layout.bits <= 6 and layout != _FOUR_BIT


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
    precision: Precision,
    arena: Arena,
    kernels: _kernels.Kernels,
) -> PackedMatrix:
    rows, inputs = weight.shape
    if gated and rows % 2:
        raise ValueError(f"a gated matrix needs an even number of rows, not {rows}")
    if bias is not None and bias.shape != (rows,):
        raise ValueError(f"a matrix of {rows} rows cannot have a bias of shape {tuple(bias.shape)}")
    parts = parts_of(weight)
    heights = [part.shape[0] for part in parts]
    biases = [None] * len(parts) if bias is None else bias.float().split(heights)
    # Gates lie beside their `up`s only within one part. Otherwise gating is a pass of its own.
    paired = gated and len(parts) == 1
    handles, held, groupings = [], list[Tensor](), []
    for part, height, part_bias in zip(parts, heights, biases, strict=True):
        order = row_order(height, paired)
        laid = _lay_out(part, order, precision, arena, kernels)
        tensors = (
            laid.panels,
            None if part_bias is None else part_bias[order],
            laid.scales,
            laid.codebook,
        )
        outputs = height // 2 if paired else height
        panels, biased, scales, codebook = map(address, tensors)
        handles.append(
            _kernels.Matrix(
                laid.form, outputs, inputs, paired, panels, biased, scales, codebook, laid.grouping
            )
        )
        held += [tensor for tensor in (*tensors, *laid.tables) if tensor is not None]
        groupings.append(laid.grouping)
    handle = _kernels.Stack(handles, gated and not paired)
    outputs = rows // 2 if gated else rows
    return PackedMatrix(handle, outputs, inputs, not gated, tuple(held), tuple(groupings))


def _lay_out(
    weight: Part, order: Tensor, precision: Precision, arena: Arena, kernels: _kernels.Kernels
) -> Panels:
    inputs, dtype, fixed = weight.shape[1], precision.dtype, precision.fixed
    in_blocks = inputs % _SCALE_BLOCK == 0
    fill = partial(_fill, arena, kernels.threads, order, inputs)
    if isinstance(weight, Tensor):
        if fixed and dtype == torch.bfloat16 and in_blocks:
            return Panels(
                _kernels.Format.fixed_bfloat16, fill(partial(_fixed_panels, kernels, weight))
            )
        return Panels(_FLOAT_FORMATS[dtype], fill(lambda rows: _float_panels(weight, rows, dtype)))
    if weight.layout == _FOUR_BIT and in_blocks:
        assert weight.codebook is not None
        fixed = fixed and bool(weight.codebook.abs().max() <= 1)
        form = _kernels.Format.fixed_four_bit if fixed else _kernels.Format.four_bit
        return Panels(
            form, fill(partial(_four_bit_panels, weight)), codebook=weight.codebook.clone()
        )
    if weight.layout == _INT8:
        panels = fill(lambda rows: by_input(weight.codes[rows] ^ 128))
        return Panels(_kernels.Format.int8, panels, scales=weight.scales[order, 0])
    form = _kernels.Format.fixed_grouped if fixed else _kernels.Format.grouped
    if precision.rounds_to_int8(weight.layout):
        form = _kernels.Format.grouped_a8
    return lay_out_grouped(weight, order, form, arena, kernels)


def _fill(
    arena: Arena, threads: int, order: Tensor, inputs: int, lay_out: Callable[[Tensor], Tensor]
) -> Tensor:
    """Copy `lay_out(rows)`, which has one entry for each panel, into the arena a slab at a time."""
    if inputs == 0 or len(order) == 0:
        return arena.take(0)
    at_once = max(1, _WEIGHTS_AT_ONCE // (inputs * PANEL))
    slabs, panels = order.split(at_once * PANEL), len(order) // PANEL
    first = lay_out(slabs[0])
    packed = arena.take(panels * first[0].nbytes).view(first.dtype).view(panels, *first.shape[1:])
    places = packed.split(at_once)

    @torch.inference_mode()
    def copy(share: range) -> None:
        for index in share:
            places[index].copy_(lay_out(slabs[index]) if index else first)

    # Most of the time goes to page faults, so each thread takes pages of its own.
    own, *shares = split(len(slabs), min(threads, 1 + len(slabs) // _SLABS_OF_A_THREAD))
    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(copy, shares)
        copy(own)
        list(others)
    return packed


def _float_panels(weight: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    return by_input(weight.detach().index_select(0, in_strip_order(rows, dtype)).to(dtype))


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
    scales = by_input(weight.scales[rows].float()).contiguous().view(torch.uint8)
    return torch.cat([codes, scales], dim=-1)
