"""What the sampler computes along rows of the vocabulary. Every tensor is contiguous float32."""

import torch
from torch import Tensor

UNIT = 2.0**43  # a weight of 1. Whole numbers of units add up alike in any order


class Reductions:
    """In plain torch, whose rounding may depend on the other rows and on the processor."""

    def total(self, x: Tensor) -> Tensor:
        """The sum along the last axis."""
        return x.sum(-1)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1)

    def threshold(self, merits: Tensor, weights: Tensor, shares: Tensor) -> Tensor:
        """[rows, 1]: the greatest merit such that the tokens which reach it hold the row's share
        of its weight, and at least one unit. Weights are from 0 to 1, and `shares` is [rows, 1].
        """
        ranked, order = merits.sort(descending=True)
        running = (weights.gather(1, order) * UNIT).long().cumsum_(-1)
        goals = (running[:, -1:] * shares.double()).ceil_().long().clamp_(min=1)
        return ranked.gather(1, torch.searchsorted(running, goals).clamp_(max=order.shape[1] - 1))
