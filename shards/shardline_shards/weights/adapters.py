"""Adds adapters to the matrices that a loader hands out, so that no block knows of them."""

from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from shardline_checkpoint.adapters.targets import modules_of, padded_rank
from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.split import as_slice
from shardline_proto import shard_pb2
from shardline_shards.backends.base import Activation, AnyBackend
from shardline_shards.backends.lora import Delta, Lora, LoraShape
from shardline_shards.weights.loader import Loader, own_rows
from shardline_shards.weights.tensors import CheckpointTensors


@dataclass
class _Adapted:
    """`matrix` is never gated, since an adapter is added before the activation."""

    matrix: Any
    projection: Projection
    lora: Lora | None = None  # until the slots have been sized


class Adapters:
    """This rank's share of every slot. It stands between a model and its backend.

    A matrix that is split by rows has those rows of `b`. One that is split by columns has those
    columns of `a`, so the ranks' usual sum adds the adapter's terms too.
    """

    def __init__(self, backend: AnyBackend) -> None:
        self.slots: Tensor | None = None  # of the rows that are being multiplied
        self._backend = backend
        self._matrices: list[_Adapted] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def adapt(self, matrix: Any, projection: Projection) -> Any:
        self._matrices.append(_Adapted(matrix, projection))
        return self._matrices[-1]

    def allocate(self, slots: int, rank: int) -> None:
        for each in self._matrices:
            heights = tuple(piece.height for piece in each.projection.pieces)
            inputs, gated = len(each.projection.columns), each.projection.gated
            shape = LoraShape(slots, padded_rank(rank), inputs, heights, gated)
            each.lora = self._backend.lora(shape)

    def load(self, adapter: shard_pb2.AdapterLoad) -> None:
        modules = {module.name: module for module in adapter.modules}
        unused = set(modules)
        for each in self._matrices:
            projection, names = each.projection, modules_of(each.projection)
            deltas = [
                _delta(modules[name], piece, projection) if name in modules else None
                for name, piece in zip(names, projection.pieces, strict=True)
            ]
            assert each.lora is not None
            each.lora.store(adapter.slot, deltas)
            unused -= set(names)
        if unused:
            raise ValueError(f"{min(unused)} of this model takes no adapter")

    def embed(self, ids: Tensor, table: Any, first_id: int = 0) -> Tensor:
        """An adapter on a tied head leaves the embedding as it is."""
        matrix = table.matrix if isinstance(table, _Adapted) else table
        return self._backend.embed(ids, matrix, first_id)

    def linear(self, x: Tensor, matrix: Any, activation: Activation | None = None) -> Tensor:
        if not isinstance(matrix, _Adapted):
            return self._backend.linear(x, matrix, activation)
        assert matrix.lora is not None
        assert self.slots is not None
        return matrix.lora.add(x, self._backend.linear(x, matrix.matrix), self.slots, activation)


class AdaptingLoader(Loader):
    def __init__(self, tensors: CheckpointTensors, backend: AnyBackend, form: WeightFormat) -> None:
        self.adapters = Adapters(backend)
        super().__init__(tensors, cast(AnyBackend, self.adapters), form)

    def matrix(self, projection: Projection) -> Any:
        if not modules_of(projection):
            return super().matrix(projection)
        return self.adapters.adapt(super().matrix(replace(projection, gated=False)), projection)


def _delta(module: shard_pb2.AdapterModule, piece: Piece, projection: Projection) -> Delta:
    a = _tensor(module.a).view(module.rank, projection.inputs)
    b = _tensor(module.b).view(piece.outputs, module.rank)
    return Delta(a[:, as_slice(projection.columns)], own_rows(b, piece), module.scale)


def _tensor(saved: shard_pb2.AdapterTensor) -> Tensor:
    return torch.frombuffer(bytearray(saved.values), dtype=getattr(torch, saved.dtype))
