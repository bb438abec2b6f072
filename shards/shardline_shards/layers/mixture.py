"""Routed experts, for a native model or one of transformers'."""

import torch
from torch import Tensor

from shardline_shards.backends.base import AnyBackend
from shardline_shards.backends.mixture import Experts, Routes


class RoutedExperts:
    """Every rank holds a slice of each expert, so all ranks work equally."""

    def __init__(self, backend: AnyBackend, experts: Experts, width: int) -> None:
        self._backend, self._experts = backend, backend.experts(experts)
        self._count, self._width = len(experts.ups), width

    def __call__(self, x: Tensor, routes: Routes) -> Tensor:
        """This rank's part of the result."""
        return self._backend.mix(x, self._experts, routes)

    def warm_up(self) -> None:
        """Sends a row to each expert, which no choice of tokens is sure to do."""
        backend, count = self._backend, self._count
        numbers = torch.arange(count, dtype=torch.int32, device=backend.device).unsqueeze(1)
        x = numbers.new_zeros(count, self._width, dtype=backend.activation_dtype)
        self(x, Routes(numbers, torch.ones_like(numbers, dtype=torch.float32)))
