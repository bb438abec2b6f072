"""Unquantised weights, which a backend converts to its own type."""

from torch import Tensor

from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.base import AnyBackend
from shardline_shards.backends.packed import Weight
from shardline_shards.weights.tensors import CheckpointTensors, mismatch


def read(
    form: WeightFormat, tensors: CheckpointTensors, piece: Piece, projection: Projection
) -> Weight:
    """A view of a piece that is saved in the format."""
    return whole_rows(tensors, piece, projection)[:, as_slice(projection.columns)]


def quantize(form: WeightFormat, rows: Tensor, columns: range, backend: AnyBackend) -> Weight:
    """`columns` of some whole rows: exactly that part of what the whole matrix would become."""
    return rows[:, as_slice(columns)]


def whole_rows(tensors: CheckpointTensors, piece: Piece, projection: Projection) -> Tensor:
    name = f"{piece.name}.weight"
    if projection.transposed:
        whole = tensors.view(name, projection.inputs, piece.outputs).T
    else:
        whole = tensors.view(name, piece.outputs, projection.inputs)
    if not whole.is_floating_point() or whole.itemsize == 1:
        raise mismatch(f"{name} holds {whole.dtype} values with no scales of a known format")
    return whole[as_slice(piece.rows)]
