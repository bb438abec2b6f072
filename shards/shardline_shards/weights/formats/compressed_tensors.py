"""compressed-tensors' integers. Its floats are in fp8.py and fp4.py."""

import torch
from torch import Tensor

from shardline_checkpoint.formats.compressed_tensors import CompressedIntegers
from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.packed import Packed
from shardline_shards.weights.formats.stored import (
    FLOATS,
    for_rows,
    group_index,
    integer_matrix,
    typed,
    unpack_words,
    word_slice,
    words,
)
from shardline_shards.weights.tensors import CheckpointTensors, mismatch


def read(
    form: CompressedIntegers, tensors: CheckpointTensors, piece: Piece, projection: Projection
) -> Packed:
    name, rows, inputs = f"{piece.name}.weight", as_slice(piece.rows), projection.inputs
    layout, bits, groups = form.layout, form.layout.bits, form.layout.groups(projection.inputs)
    if f"{name}_shape" in tensors:
        shape, expected = tensors.view(f"{name}_shape").tolist(), [piece.outputs, inputs]
        if shape != expected:
            raise mismatch(f"{name} has shape {shape} instead of {expected}")

    def codes(span: range) -> Tensor:
        if f"{name}_packed" in tensors:
            width = words(inputs, bits)
            packed = typed(tensors, f"{name}_packed", (torch.int32,), piece.outputs, width)
            return unpack_words(packed[rows, word_slice(span, bits)], bits, len(span))
        signed = typed(tensors, name, (torch.int8,), piece.outputs, inputs)
        return _unsigned(signed[rows, as_slice(span)], bits, name)

    scales = typed(tensors, f"{name}_scale", FLOATS)
    return integer_matrix(
        layout,
        projection,
        codes,
        for_rows(scales, f"{name}_scale", piece, groups, form.block_rows),
        _zeros(form, tensors, piece, groups),
        group_index(tensors, f"{name}_g_idx", layout, inputs),
    )


def _zeros(
    form: CompressedIntegers, tensors: CheckpointTensors, piece: Piece, groups: int
) -> Tensor | None:
    name, bits = f"{piece.name}.weight_zero_point", form.layout.bits
    if not form.layout.has_zeros and name not in tensors:
        return None
    whole = typed(tensors, name, (torch.int32, torch.int8))
    if whole.dtype == torch.int8:
        whole = _unsigned(whole, bits, name)
    else:  # packed along the outputs
        packed = tensors.view(name, words(piece.outputs, bits), groups)
        whole = unpack_words(packed.T, bits, piece.outputs).T
    return for_rows(whole, name, piece, groups, form.block_rows)


def _unsigned(signed: Tensor, bits: int, name: str) -> Tensor:
    codes = signed.view(torch.uint8) + (1 << bits - 1)
    if int(codes.max()) >> bits:
        raise mismatch(f"{name} has values of more than {bits} bits")
    return codes
