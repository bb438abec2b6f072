"""Adapters for the compiled kernels: each piece's `a` and then its `b`, cut into panels."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shards import _kernels
from shardline_shards.backends.base import Activation
from shardline_shards.backends.cpu.activations import describe_activation
from shardline_shards.backends.cpu.memory import Arena
from shardline_shards.backends.cpu.panels import PANEL, by_input, checked, in_strip_order
from shardline_shards.backends.cpu.replay import new_rows, submit
from shardline_shards.backends.lora import Delta, Lora, LoraShape


class CpuLora(Lora):
    def __init__(
        self, shape: LoraShape, dtype: torch.dtype, arena: Arena, kernels: _kernels.Kernels
    ) -> None:
        self._shape, self._kernels = shape, kernels
        sizes = [shape.rank * (shape.inputs + h + -h % PANEL) for h in shape.heights]
        *self._offsets, size = accumulate(sizes, initial=0)
        *firsts, self._outputs = accumulate(shape.heights, initial=0)
        memory = arena.take(shape.slots * size * dtype.itemsize)
        # Touched now, so that the cache is sized from what is really left.
        self._data = memory.view(dtype).view(shape.slots, size).zero_()
        self._ranks = torch.zeros(shape.slots, len(sizes), dtype=torch.int32)
        self._scales = torch.zeros(shape.slots, len(sizes), dtype=torch.float32)
        in_bytes = [offset * dtype.itemsize for offset in self._offsets]
        self._pieces = torch.tensor(list(zip(firsts, shape.heights, in_bytes, strict=True)))
        self._handle = _kernels.Lora(
            _kernels.Format[str(dtype).removeprefix("torch.")],
            shape.inputs,
            shape.gated,
            shape.slots,
            size * dtype.itemsize,
            shape.rank,
            len(sizes),
            self._pieces.data_ptr(),
            self._ranks.data_ptr(),
            self._scales.data_ptr(),
            self._data.data_ptr(),
        )

    def store(self, slot: int, deltas: Sequence[Delta | None]) -> None:
        shape = self._shape
        self._ranks[slot] = 0
        for piece, (delta, height) in enumerate(zip(deltas, shape.heights, strict=True)):
            if delta is None:
                continue
            a, b, scale = delta
            rank = len(a)
            if rank > shape.rank or (a.shape[1], *b.shape) != (shape.inputs, height, rank):
                raise ValueError(f"{list(a.shape)} and {list(b.shape)} do not fit {shape}")
            start = self._offsets[piece]
            for panels in (_panels(a, self._data.dtype), _panels(b, self._data.dtype)):
                self._data[slot, start : start + panels.numel()].view(panels.shape).copy_(panels)
                start += panels.numel()
            self._ranks[slot, piece], self._scales[slot, piece] = rank, scale

    def add(self, x: Tensor, y: Tensor, slots: Tensor, activation: Activation | None) -> Tensor:
        rows = x.shape[0]
        out = new_rows(x, self._outputs // 2) if self._shape.gated else y
        operation = self._kernels.add_lora(
            self._handle,
            describe_activation(activation),
            checked(slots, rows, dtype=torch.int32),
            checked(x, rows, self._shape.inputs),
            checked(y, rows, self._outputs),
            out.data_ptr(),
        )
        submit(operation, x, self)
        return out


def _panels(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """[panels, inputs, 16]"""
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % PANEL))
    return by_input(padded.index_select(0, in_strip_order(torch.arange(len(padded)), dtype)))
