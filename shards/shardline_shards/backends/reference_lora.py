"""Adapters in plain torch. Every row goes through every slot, so that no slot is read back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardline_shards.backends.base import Activation
from shardline_shards.backends.lora import Delta, Lora, LoraShape

Finish = Callable[[Tensor, Activation | None, bool], Tensor]  # activates, and gates if told to


class ReferenceLora(Lora):
    """`a` and `b` hold zeros beyond an adapter's rank."""

    def __init__(
        self, shape: LoraShape, device: torch.device, dtype: torch.dtype, finish: Finish
    ) -> None:
        slots, pieces = shape.slots, len(shape.heights)
        self.shape = shape
        self.a = torch.zeros(slots, pieces, shape.rank, shape.inputs, dtype=dtype, device=device)
        self.b = torch.zeros(slots, sum(shape.heights), shape.rank, dtype=dtype, device=device)
        self.ranks = torch.zeros(slots, pieces, dtype=torch.int32, device=device)
        self.scales = torch.zeros(slots, pieces, dtype=torch.float32, device=device)
        self.finish = finish

    def store(self, slot: int, deltas: Sequence[Delta | None]) -> None:
        for held in (self.a, self.b, self.ranks):
            held[slot].zero_()
        heights = list(self.shape.heights)
        for piece, (delta, b) in enumerate(zip(deltas, self.b[slot].split(heights), strict=True)):
            if delta is not None:
                rank = len(delta.a)
                self.a[slot, piece, :rank].copy_(delta.a)
                b[:, :rank].copy_(delta.b)
                self.ranks[slot, piece], self.scales[slot, piece] = rank, delta.scale

    def add(self, x: Tensor, y: Tensor, slots: Tensor, activation: Activation | None) -> Tensor:
        wide, total, heights = x.float(), y.float(), list(self.shape.heights)
        for slot in range(self.shape.slots):
            pieces = zip(self.a[slot], self.b[slot].split(heights), self.scales[slot], strict=True)
            terms = [(wide @ a.float().T * scale) @ b.float().T for a, b, scale in pieces]
            total = torch.where((slots == slot).unsqueeze(1), total + torch.cat(terms, 1), total)
        return self.finish(total, activation, self.shape.gated).to(y.dtype)
