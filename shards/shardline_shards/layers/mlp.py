"""The feed-forward half of a layer. Each returns this rank's term of the sum."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardline_checkpoint.blocks.mixture import MixtureSpec
from shardline_shards.backends.base import Activation, AnyBackend


@dataclass(frozen=True, slots=True)
class Mlp:
    backend: AnyBackend
    up: Any
    down: Any
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        return self.backend.linear(self.backend.linear(x, self.up, self.activation), self.down)


@dataclass(frozen=True, slots=True)
class Mixture:
    """Every rank holds the router and a slice of each expert, so all ranks work equally."""

    backend: AnyBackend
    router: Any
    experts: Sequence[Mlp]
    spec: MixtureSpec

    def __call__(self, x: Tensor) -> Tensor:
        # torch takes each row of a softmax or a top-k alone, so other rows cannot change it.
        scores = self.backend.linear(x, self.router).float()
        best, chosen = scores.topk(self.spec.chosen)
        weights = (
            best.softmax(-1) if self.spec.renormalize else scores.softmax(-1).gather(1, chosen)
        )
        return mix(x, self.experts, chosen, weights)


def mix(x: Tensor, experts: Sequence[Mlp], chosen: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each row's `chosen` experts, added in the order of their numbers."""
    order = chosen.flatten().argsort(stable=True)
    counts = torch.bincount(chosen.flatten(), minlength=len(experts)).tolist()
    rows_of = (order // chosen.shape[1]).split(counts)
    weights_of = weights.float().flatten().index_select(0, order).unsqueeze(1).split(counts)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert, rows, weight in zip(experts, rows_of, weights_of, strict=True):
        if len(rows):
            total.index_add_(0, rows, expert(x.index_select(0, rows)) * weight)
    return total.to(x.dtype)
