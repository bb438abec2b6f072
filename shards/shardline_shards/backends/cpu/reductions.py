"""The sampler's reductions, with the same bits in any batch and on any processor."""

import torch
from torch import Tensor

from shardline_shards import _kernels
from shardline_shards.backends.cpu.panels import checked
from shardline_shards.backends.reductions import Reductions


class CpuReductions(Reductions):
    def __init__(self, kernels: _kernels.Kernels) -> None:
        self._kernels = kernels

    def total(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape[:-1])
        self._kernels.total(x.shape[-1], checked(x, *x.shape), out.data_ptr()).run(out.numel())
        return out

    def softmax(self, x: Tensor) -> Tensor:
        return self._softmax(x, log=False)

    def log_softmax(self, x: Tensor) -> Tensor:
        return self._softmax(x, log=True)

    def threshold(self, merits: Tensor, weights: Tensor, shares: Tensor) -> Tensor:
        (rows, width), out = merits.shape, torch.empty_like(shares)
        addresses = checked(merits, rows, width), checked(weights, rows, width)
        self._kernels.threshold(width, *addresses, checked(shares, rows, 1), out.data_ptr()).run(
            rows
        )
        return out

    def _softmax(self, x: Tensor, log: bool) -> Tensor:
        (rows, width), out = x.shape, torch.empty_like(x)
        self._kernels.softmax(width, log, checked(x, rows, width), out.data_ptr()).run(rows)
        return out
