"""Moves slices from a checkpoint into a backend, one matrix at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardline_checkpoint.config import Quantize
from shardline_checkpoint.describe import check_blocks
from shardline_checkpoint.layout import Piece, Projection
from shardline_shards.backends.base import AnyBackend
from shardline_shards.backends.packed import EightBit, FourBit, Weight, dequantize
from shardline_shards.weights.quantized import as_slice, quantize, read_saved
from shardline_shards.weights.tensors import Tensors, mismatch

_VALUES_AT_ONCE = 1 << 20  # quantising needs several float32 copies of what it is given


class Loader:
    def __init__(self, tensors: Tensors, backend: AnyBackend, quantize: Quantize | None) -> None:
        """`quantize` applies to float matrices; those saved quantised stay as they are."""
        self.tensors = tensors
        self.backend = backend
        self.bytes_held = 0
        self._quantize = quantize

    def matrix(self, projection: Projection) -> Any:
        weight = _stack([part for p in projection.pieces for part in self._parts(p, projection)])
        bias = None
        if projection.biased:
            stored = [
                (self.tensors.view(f"{p.name}.bias", p.outputs), p) for p in projection.pieces
            ]
            bias = torch.cat([whole[as_slice(piece.rows)] for whole, piece in stored])
        matrix = self.backend.matrix(
            weight, bias if projection.adds_bias else None, gated=projection.gated
        )
        self.bytes_held += self.backend.matrix_bytes(matrix)
        return matrix

    def vector(self, name: str, length: int) -> Tensor:
        vector = self.tensors.view(name, length).to(self.backend.device, torch.float32, copy=True)
        self.bytes_held += vector.nbytes
        return vector

    def embedding_and_head(
        self, embedding: Projection, head: Projection, tied: bool
    ) -> tuple[Any, Any]:
        """A tied pair is one matrix, saved under either name. If both are saved and differ, the
        weights are right and the config is wrong, as transformers has it."""
        saved = [p for p in (embedding, head) if f"{p.pieces[0].name}.weight" in self.tensors]
        views = (self._rows(p.pieces[0], p) for p in saved)
        if tied and saved and (len(saved) == 1 or torch.equal(*views)):
            matrix = self.matrix(saved[0])
            return matrix, matrix
        return self.matrix(embedding), self.matrix(head)

    def _parts(self, piece: Piece, projection: Projection) -> Iterator[Weight]:
        if saved := read_saved(self.tensors, piece, projection):
            yield saved
            return
        rows, mode = self._rows(piece, projection), self._quantize
        if mode is None or not projection.quantizable:
            yield rows[:, as_slice(projection.columns)]
            return
        if mode != "bitsandbytes":
            check_blocks(projection)
        for some in rows.split(max(1, _VALUES_AT_ONCE // projection.inputs)):
            yield quantize(some, projection.columns, mode, self.backend.device, self.backend.dtype)

    def _rows(self, piece: Piece, projection: Projection) -> Tensor:
        name = f"{piece.name}.weight"
        if projection.transposed:
            whole = self.tensors.view(name, projection.inputs, piece.outputs).T
        else:
            whole = self.tensors.view(name, piece.outputs, projection.inputs)
        if not whole.is_floating_point() or whole.itemsize == 1:
            raise mismatch(f"{name} holds {whole.dtype} values with no bitsandbytes scales")
        return whole[as_slice(piece.rows)]


def _stack(parts: list[Weight]) -> Weight:
    """The parts' rows, one below the other, in contiguous memory of their own."""
    quantized = [part for part in parts if isinstance(part, FourBit | EightBit)]
    if len(quantized) < len(parts):  # a saved checkpoint may leave some of them unquantised
        return torch.cat([dequantize(part) for part in parts]).contiguous()
    codes = torch.cat([part.codes for part in quantized])
    return replace(quantized[0], codes=codes, scales=torch.cat([part.scales for part in quantized]))
