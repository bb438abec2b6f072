"""What takes the place of a transformers model's heavy modules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardline_shards.backends.base import AnyBackend


class Rowwise(nn.Module):
    """Applies a function of [rows, width] tensors to inputs with any leading dimensions."""

    def __init__(self, function: Callable[[Tensor], Tensor], backend: AnyBackend) -> None:
        super().__init__()
        self._function = function
        # Models look at a layer's weight for its type and device.
        self.weight = torch.empty(0, dtype=backend.activation_dtype, device=backend.device)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.weight.dtype).contiguous()
        return self._function(rows).view(*x.shape[:-1], -1)


class Lookup(Rowwise):
    def forward(self, x: Tensor) -> Tensor:
        return self._function(x.flatten().int()).view(*x.shape, -1)


class Call(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *arguments: Any, **named: Any) -> Any:
        return self._function(*arguments, **named)


def chain(steps: Sequence[Callable[[Tensor], Tensor]]) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return run
