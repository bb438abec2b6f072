"""Moves slices from a checkpoint into a backend, one matrix at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardline_checkpoint.formats.base import FLOATS, WeightFormat
from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.split import as_slice
from shardline_shards.backends.base import AnyBackend
from shardline_shards.backends.packed import Stacked, Weight, stack
from shardline_shards.weights import formats
from shardline_shards.weights.formats.floats import whole_rows
from shardline_shards.weights.tensors import CheckpointTensors

_VALUES_AT_ONCE = 1 << 20  # quantising needs several float32 copies of what it is given


class Loader:
    def __init__(self, tensors: CheckpointTensors, backend: AnyBackend, form: WeightFormat) -> None:
        self.tensors = tensors
        self.backend = backend
        self.format = form
        self.bytes_held = 0
        self._saved = form.members if form.saved else ()

    def matrix(self, projection: Projection) -> Any:
        bias = None
        if projection.biased:
            stored = [
                (self.tensors.view(f"{p.name}.bias", p.outputs), p) for p in projection.pieces
            ]
            bias = torch.cat([own_rows(whole, piece) for whole, piece in stored])
        weight, bias = self.weight(projection), bias if projection.adds_bias else None
        matrix = self.backend.matrix(weight, bias, gated=projection.gated)
        self.bytes_held += self.backend.matrix_bytes(matrix)
        return matrix

    def head_matrices(self, weights: Tensor) -> Any:
        self.bytes_held += weights.numel() * self.backend.dtype.itemsize
        return self.backend.head_matrices(weights)

    def weight(self, projection: Projection) -> Weight:
        return stack([part for p in projection.pieces for part in self._parts(p, projection)])

    def vector(self, name: str, length: int) -> Tensor:
        return self.hold(self.tensors.view(name, length))

    def hold(self, values: Tensor) -> Tensor:
        """A float32 copy on the device."""
        vector = values.to(self.backend.device, torch.float32, copy=True).contiguous()
        self.bytes_held += vector.nbytes
        return vector

    def embedding_and_head(
        self, embedding: Projection, head: Projection, tied: bool
    ) -> tuple[Any, Any]:
        """A tied pair is one matrix, saved under either name. If both are saved and differ, the
        weights are right and the config is wrong, as transformers has it."""
        saved = [p for p in (embedding, head) if self._has(p)]
        if tied and saved and (len(saved) == 1 or self._same(embedding, head)):
            matrix = self.matrix(saved[0])
            return matrix, matrix
        return self.matrix(replace(embedding, role="embedding")), self.matrix(head)

    def _holds(self, piece: Piece, form: WeightFormat) -> bool:
        return any(piece.name + marker in self.tensors for marker in form.markers)

    def _has(self, table: Projection) -> bool:
        return any(self._holds(table.pieces[0], f) for f in (FLOATS, *self._saved))

    def _same(self, *tables: Projection) -> bool:
        if any(self._format_of(p.pieces[0], p).saved for p in tables):
            return False
        return torch.equal(*(whole_rows(self.tensors, p.pieces[0], p) for p in tables))

    def _format_of(self, piece: Piece, projection: Projection) -> WeightFormat:
        """The tensors have the last word on which matrices are saved quantised."""
        expected = self.format.of(piece.name, projection.role)
        for form in (expected, *self._saved):
            if form.saved and self._holds(piece, form):
                return form
        return self.format.of_floats(projection.role) if expected.saved else expected

    def _parts(self, piece: Piece, projection: Projection) -> Iterator[Weight]:
        form = self._format_of(piece, projection)
        form.check_cut(projection)
        if form.saved or form.name is None:
            yield _picked(formats.read(form, self.tensors, piece, projection), piece)
            return
        rows = whole_rows(self.tensors, piece, projection)
        rows = rows[list(piece.picks)] if piece.picks else rows
        for some in rows.split(max(1, _VALUES_AT_ONCE // projection.inputs)):
            yield formats.quantize(form, some, projection.columns, self.backend)


def own_rows(whole: Tensor, piece: Piece) -> Tensor:
    rows = whole[as_slice(piece.rows)]
    return rows[list(piece.picks)] if piece.picks else rows


def _picked(rows: Weight, piece: Piece) -> Weight:
    if not piece.picks:
        return rows
    assert not isinstance(rows, Stacked)
    picks = torch.tensor(piece.picks)
    return rows[picks] if isinstance(rows, Tensor) else rows.rows(picks)
