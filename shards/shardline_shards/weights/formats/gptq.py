"""GPTQ. Its tensors are [inputs, outputs]. Codes are packed along the first, and zero points along
the second."""

import torch
from torch import Tensor

from shardline_checkpoint.formats.gptq import Gptq
from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.packed import Packed
from shardline_shards.weights.formats.stored import (
    FLOATS,
    group_index,
    integer_matrix,
    typed,
    unpack_words,
    word_slice,
    words,
)
from shardline_shards.weights.tensors import CheckpointTensors, mismatch

_ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}  # a word with 1 in every place


def read(form: Gptq, tensors: CheckpointTensors, piece: Piece, projection: Projection) -> Packed:
    name, rows, inputs = piece.name, as_slice(piece.rows), projection.inputs
    layout, bits = form.layout, form.layout.bits
    codes = typed(tensors, f"{name}.qweight", (torch.int32,), words(inputs, bits), piece.outputs)
    scales = typed(tensors, f"{name}.scales", FLOATS, layout.groups(inputs), piece.outputs)
    return integer_matrix(
        layout,
        projection,
        lambda span: unpack_words(codes[word_slice(span, bits), rows].T, bits, len(span)),
        scales.T[rows],
        _zeros(form, tensors, f"{name}.qzeros", *scales.shape).T[rows],
        group_index(tensors, f"{name}.g_idx", layout, inputs),
    )


def _zeros(form: Gptq, tensors: CheckpointTensors, name: str, groups: int, outputs: int) -> Tensor:
    bits = form.layout.bits
    packed = typed(tensors, name, (torch.int32,), groups, words(outputs, bits))
    if form.less_one == "by word" and bits in _ONES:
        zeros = unpack_words(packed + _ONES[bits], bits, outputs)
    else:
        zeros = (unpack_words(packed, bits, outputs) + bool(form.less_one)) & (1 << bits) - 1
    # The other convention would load, and move every weight by one step.
    if not form.layout.has_zeros and any((zeros == form.layout.zero + d).all() for d in (-1, 1)):
        other = "gptq_v2" if form.less_one else "gptq"
        raise mismatch(f"{name} holds zero points as `checkpoint_format` {other} saves them")
    return zeros
