"""GGUF's matrices. Blocks are rearranged into a packed layout, and no weight is rounded again."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardline_checkpoint.formats.gguf import GgufBlocks, GgufMatrix
from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.split import as_slice, shifted
from shardline_shards.backends.packed import Packed, Weight, stack, unpack_bits
from shardline_shards.weights.interleaving import in_halves
from shardline_shards.weights.tensors import CheckpointTensors

_WEIGHTS_AT_ONCE = 1 << 22  # each takes a few bytes while it is rearranged

# A block's codes, one in each byte, and the layout's other tensors. Each is [rows, blocks, some].
Fields = tuple[Tensor, dict[str, Tensor]]


def read_floats(
    form: GgufMatrix, tensors: CheckpointTensors, piece: Piece, projection: Projection
) -> Weight:
    whole = tensors.view(piece.name + form.markers[0], piece.outputs, projection.inputs)
    return _own_rows(form, whole[:, as_slice(projection.columns)], piece)


def read_blocks(
    form: GgufBlocks, tensors: CheckpointTensors, piece: Piece, projection: Projection
) -> Weight:
    (sizes, unpack), columns = _BLOCKS[form.kind], projection.columns
    weights = form.layout.super_size or form.group_size
    count = -(-projection.inputs // weights)
    whole = tensors.view(piece.name + form.markers[0], piece.outputs, count * sum(sizes))
    first, end = columns.start // weights, -(-columns.stop // weights)
    blocks = _own_rows(form, whole.unflatten(1, (count, -1))[:, first:end], piece)

    def rearranged(rows: Tensor) -> Packed:
        codes, others = unpack(*rows.split(sizes, -1))
        others = {name: tensor.flatten(1) for name, tensor in others.items()}
        packed = Packed.from_codes(form.layout, codes.flatten(1), **others)
        return packed.columns(shifted(columns, -first * weights))

    return stack(map(rearranged, blocks.split(max(1, _WEIGHTS_AT_ONCE // len(columns)))))


def _own_rows(form: GgufMatrix, whole: Tensor, piece: Piece) -> Tensor:
    rows = whole[as_slice(piece.rows)]  # whole heads, where there are any
    return in_halves(rows, form.interleaved) if form.interleaved else rows


def _spread(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds `run` codes in its lowest bits, the next `run` above, and so on."""
    runs = packed.unflatten(-1, (-1, run))
    codes = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.cat(codes, -1).flatten(-2)


def _half(pair: Tensor) -> Tensor:
    return pair.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _q8_0(scale: Tensor, codes: Tensor) -> Fields:
    return codes ^ 128, {"scales": _half(scale)}


def _q4_0(scale: Tensor, codes: Tensor) -> Fields:
    return _spread(codes, 4, 16), {"scales": _half(scale)}


def _q5_0(scale: Tensor, high: Tensor, low: Tensor) -> Fields:
    return _spread(low, 4, 16) | unpack_bits(high, 1) << 4, {"scales": _half(scale)}


def _with_minimum(
    plain: Callable[..., Fields], scale: Tensor, least: Tensor, *rest: Tensor
) -> Fields:
    codes, others = plain(scale, *rest)
    return codes, others | {"minimums": _half(least)}


def _q2_k(scales: Tensor, codes: Tensor, scale: Tensor, least: Tensor) -> Fields:
    supers = {"super_scales": _half(scale), "super_minimums": -_half(least)}
    return _spread(codes, 2, 32), {"scales": scales, **supers}


def _q3_k(
    high: Tensor, low: Tensor, low_scales: Tensor, high_scales: Tensor, scale: Tensor
) -> Fields:
    scales = (_spread(low_scales, 4, 8) | _spread(high_scales, 2, 4) << 4).view(torch.int8) - 32
    codes = _spread(low, 2, 32) | _spread(high, 1, 32) << 2
    return codes, {"scales": scales, "super_scales": _half(scale)}


def _q4_k(scale: Tensor, least: Tensor, factors: Tensor, codes: Tensor) -> Fields:
    # Scales and minimums have 6 bits. The last four of each lend their top two to the first four.
    scales, minimums, rest = factors.split(4, -1)
    return _spread(codes, 4, 32), {
        "scales": torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], -1).view(torch.int8),
        "minimums": torch.cat([minimums & 63, rest >> 4 | minimums >> 6 << 4], -1).view(torch.int8),
        "super_scales": _half(scale),
        "super_minimums": -_half(least),
    }


def _q5_k(scale: Tensor, least: Tensor, factors: Tensor, high: Tensor, low: Tensor) -> Fields:
    codes, others = _q4_k(scale, least, factors, low)
    return codes | _spread(high, 1, 32) << 4, others


def _q6_k(low: Tensor, high: Tensor, scales: Tensor, scale: Tensor) -> Fields:
    codes = _spread(low, 4, 64) | _spread(high, 2, 32) << 4
    return codes, {"scales": scales.view(torch.int8), "super_scales": _half(scale)}


# For each type, the bytes in each field of a block, and what takes those fields.
_BLOCKS: dict[str, tuple[list[int], Callable[..., Fields]]] = {
    "Q8_0": ([2, 32], _q8_0),
    "Q5_0": ([2, 4, 16], _q5_0),
    "Q5_1": ([2, 2, 4, 16], partial(_with_minimum, _q5_0)),
    "Q4_0": ([2, 16], _q4_0),
    "Q4_1": ([2, 2, 16], partial(_with_minimum, _q4_0)),
    "Q6_K": ([128, 64, 16, 2], _q6_k),
    "Q5_K": ([2, 2, 12, 32, 128], _q5_k),
    "Q4_K": ([2, 2, 12, 128], _q4_k),
    "Q3_K": ([32, 64, 8, 4, 2], _q3_k),
    "Q2_K": ([16, 64, 2, 2], _q2_k),
}
