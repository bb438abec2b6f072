"""8-bit floats."""

from dataclasses import replace

import torch

from shardline_checkpoint.formats.fp8 import Fp8
from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.packed import Packed
from shardline_shards.weights.formats.stored import (
    FLOATS,
    as_exponents,
    for_rows,
    type_name,
    typed,
)
from shardline_shards.weights.tensors import CheckpointTensors

_VALUES = (torch.float8_e4m3fn, torch.float8_e5m2)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def read(form: Fp8, tensors: CheckpointTensors, piece: Piece, projection: Projection) -> Packed:
    inputs = projection.inputs
    values = typed(tensors, f"{piece.name}.weight", _VALUES, piece.outputs, inputs)
    name = next(piece.name + end for end in form.markers if piece.name + end in tensors)
    whole = as_exponents(typed(tensors, name, (*FLOATS, *_EXPONENTS)))
    if form.layout.scale_type == "float32":
        whole = whole.float()
    layout = replace(form.layout, values=type_name(values), scale_type=type_name(whole))
    scales = for_rows(whole, name, piece, layout.groups(inputs), form.block_rows)
    codes = values.view(torch.uint8)[as_slice(piece.rows)]
    return Packed(layout, inputs, codes, scales).columns(projection.columns)
