"""What the readers of packed formats share. They take views, so that only a slice is read."""

from collections.abc import Callable
from dataclasses import replace
from math import lcm
from typing import Any

import torch
from torch import Tensor

from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.packing import PackedLayout
from shardline_checkpoint.split import as_slice, shifted
from shardline_shards.backends.packed import Packed, unpack_bits
from shardline_shards.weights.tensors import CheckpointTensors, mismatch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_WHOLE_WORDS = 32  # this many codes of any width fill whole int32s


def typed(
    tensors: CheckpointTensors, name: str, dtypes: tuple[torch.dtype, ...], *shape: int
) -> Tensor:
    tensor = tensors.view(name, *shape)
    if tensor.dtype not in dtypes:
        raise mismatch(f"{name} holds {tensor.dtype} values instead of {dtypes[0]}")
    return tensor


def type_name(tensor: Tensor) -> Any:
    """As a layout spells it."""
    return str(tensor.dtype).removeprefix("torch.")


def for_rows(whole: Tensor, name: str, piece: Piece, groups: int, block_rows: int = 1) -> Tensor:
    """[the piece's rows, groups] of a tensor that has a value for each block, or one in all.

    Libraries differ in the dimensions of length 1 that they give it.
    """
    if whole.numel() == 1 and groups == 1:
        return whole.reshape(1, 1).expand(len(piece.rows), 1)
    shape = [-(-piece.outputs // block_rows), groups]
    if [n for n in whole.shape if n != 1] != [n for n in shape if n != 1]:
        raise mismatch(f"{name} has shape {list(whole.shape)} instead of {shape}")
    if block_rows == 1:
        return whole.reshape(shape)[as_slice(piece.rows)]
    return whole.reshape(shape)[torch.arange(piece.rows.start, piece.rows.stop) // block_rows]


def as_exponents(scales: Tensor) -> Tensor:
    """Scales that are powers of two are usually saved as plain bytes."""
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


def words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def word_slice(span: range, bits: int) -> slice:
    return slice(span.start * bits // 32, words(span.stop, bits))


def unpack_words(packed: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [rows, count], from int32 rows that are each one stream of bits, the lowest first."""
    stream = packed.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if 8 % bits == 0:
        return unpack_bits(stream, bits)[:, :count]
    single = unpack_bits(stream, 1)[:, : count * bits].unflatten(1, (count, bits))
    return torch.sum(single << torch.arange(bits, dtype=torch.uint8), 2, dtype=torch.uint8)


def group_index(
    tensors: CheckpointTensors, name: str, layout: PackedLayout, inputs: int
) -> Tensor | None:
    """Each input's group, if that is not simply the next. The config's word on it is not needed."""
    if name not in tensors:
        return None
    index = typed(tensors, name, (torch.int32, torch.int64), inputs).int()
    unset = bool((index == -1).all())  # as compressed-tensors first fills it
    if unset or torch.equal(index, torch.arange(inputs).int() // (layout.group_size or inputs)):
        return None
    if index.min() < 0 or index.max() >= layout.groups(inputs):
        raise mismatch(f"{name} names a group outside the {layout.groups(inputs)} that a row has")
    return index


def integer_matrix(
    layout: PackedLayout,
    projection: Projection,
    codes: Callable[[range], Tensor],
    scales: Tensor,
    zeros: Tensor | None,
    index: Tensor | None = None,
) -> Packed:
    """`codes` reads uint8 [rows, some inputs]. `scales` and `zeros` are [rows, every group]."""
    columns, size = projection.columns, None if index is not None else layout.group_size
    unit = lcm(_WHOLE_WORDS, size or 1)
    span = range(
        columns.start // unit * unit, min(-(-columns.stop // unit) * unit, projection.inputs)
    )
    groups = slice(span.start // size, -(-span.stop // size)) if size else slice(None)
    layout, parts = replace(layout, scale_type=type_name(scales)), {"scales": scales[:, groups]}
    if zeros is not None and (layout.has_zeros or (zeros != layout.zero).any()):
        layout, parts["zeros"] = replace(layout, zero=0, has_zeros=True), zeros[:, groups]
    if index is not None:
        layout = replace(layout, group_size=None, indexed_groups=scales.shape[1])
        parts["group_index"] = index[as_slice(span)]
    return Packed.from_codes(layout, codes(span), **parts).columns(shifted(columns, -span.start))
