"""MXFP4 and NVFP4."""

import torch

from shardline_checkpoint.formats.fp4 import Fp4
from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.packed import Packed
from shardline_shards.weights.formats.stored import FLOATS, for_rows, typed
from shardline_shards.weights.tensors import CheckpointTensors, mismatch

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # a code's top bit is its sign


def read(form: Fp4, tensors: CheckpointTensors, piece: Piece, projection: Projection) -> Packed:
    layout, inputs, name = form.layout, projection.inputs, piece.name + form.codes
    codes = typed(tensors, name, (torch.uint8,))
    codes = codes.flatten(1) if codes.ndim == 3 else codes  # transformers keeps each group apart
    if list(codes.shape) != (shape := [piece.outputs, -(-inputs // 2)]):
        raise mismatch(f"{name} has shape {list(codes.shape)} instead of {shape}")
    name, kind = piece.name + form.scales, getattr(torch, layout.scale_type)
    whole = typed(tensors, name, (kind, torch.uint8)).view(kind)
    scales, outer = for_rows(whole, name, piece, layout.groups(inputs)), None
    if form.matrix_scale:
        name = piece.name + form.matrix_scale
        outer = for_rows(typed(tensors, name, FLOATS).float(), name, piece, 1)
    codebook = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)])
    own = codes[as_slice(piece.rows)]
    matrix = Packed(layout, inputs, own, scales, super_scales=outer, codebook=codebook)
    return matrix.columns(projection.columns)
