"""AWQ. Its tensors are [inputs, outputs], and an int32 holds eight outputs."""

import torch
from torch import Tensor

from shardline_checkpoint.formats.awq import Awq
from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.packed import Packed
from shardline_shards.weights.formats.stored import (
    FLOATS,
    integer_matrix,
    typed,
    unpack_words,
    word_slice,
    words,
)
from shardline_shards.weights.tensors import CheckpointTensors


def read(form: Awq, tensors: CheckpointTensors, piece: Piece, projection: Projection) -> Packed:
    name, rows, inputs = piece.name, piece.rows, projection.inputs
    groups, width = form.layout.groups(inputs), words(piece.outputs, 4)
    codes = typed(tensors, f"{name}.qweight", (torch.int32,), inputs, width)
    zeros = typed(tensors, f"{name}.qzeros", (torch.int32,), groups, width)
    scales = typed(tensors, f"{name}.scales", FLOATS, groups, piece.outputs)
    return integer_matrix(
        form.layout,
        projection,
        lambda span: _rows(codes[as_slice(span)], rows),
        scales.T[as_slice(rows)],
        _rows(zeros, rows),
    )


def _rows(packed: Tensor, rows: range) -> Tensor:
    """uint8 [rows, len(packed)]. From its low end, a word holds outputs 0, 2, 4, 6, 1, 3, 5, 7."""
    held = packed[:, word_slice(rows, 4)]
    codes = unpack_words(held, 4, 8 * held.shape[1]).unflatten(1, (-1, 2, 4))
    return torch.narrow(codes.permute(1, 3, 2, 0).flatten(0, 2), 0, rows.start % 8, len(rows))
