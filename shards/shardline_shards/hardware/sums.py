"""The sampler's sums, along the last axis. Its terms are float32, from 0 to about 16.

On a GPU the order of a sum follows from the tensor's shape and address, and that of a running sum
from timing too. Integers add up alike in any order.
"""

import torch
from torch import Tensor

_UNIT = 2.0**43  # so an int64 holds the sum of a million terms of 1


class Sums:
    """torch's own."""

    def total(self, x: Tensor) -> Tensor:
        return x.sum(-1)

    def running(self, x: Tensor) -> Tensor:
        return x.cumsum(-1)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def log_softmax(self, x: Tensor) -> Tensor:
        return x.log_softmax(-1)


class RepeatableSums(Sums):
    """The same batch gives the same bits."""

    def running(self, x: Tensor) -> Tensor:
        return _to_float(_to_fixed(x).cumsum_(-1))


class ExactSums(RepeatableSums):
    """A row gives the same bits in any batch."""

    def total(self, x: Tensor) -> Tensor:
        return _to_float(_to_fixed(x).sum(-1))

    def softmax(self, x: Tensor) -> Tensor:
        weights = (x - x.amax(-1, keepdim=True)).exp_()
        return weights.div_(self.total(weights)[..., None])

    def log_softmax(self, x: Tensor) -> Tensor:
        shifted = x - x.amax(-1, keepdim=True)
        return shifted.sub_(self.total(shifted.exp()).log_()[..., None])


def _to_fixed(x: Tensor) -> Tensor:
    return (x * _UNIT).to(torch.int64)


def _to_float(x: Tensor) -> Tensor:
    return x.float().div_(_UNIT)
