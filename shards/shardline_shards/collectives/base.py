"""The contract between the ranks of one replica."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor


class Collectives(ABC):
    """Every rank makes the same calls in the same order. A wait past its deadline raises."""

    name: str
    rank: int
    size: int
    timeout: float  # seconds that a wait may take; it can be changed
    bit_exact: bool  # an element's sum does not depend on where it lies in the tensor
    capturable: bool = False  # its calls can be recorded in a CUDA graph

    @abstractmethod
    def sum(self, x: Tensor) -> Tensor:
        """The elementwise sum over the ranks, on every rank. It may overwrite `x`."""

    @abstractmethod
    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, all of one shape, as [size, *shape] on every rank."""

    @abstractmethod
    def broadcast(self, x: Tensor) -> Tensor:
        """Rank 0's `x`, on every rank. It may overwrite `x`."""

    def gather_columns(self, x: Tensor, shares: Sequence[range], groups: int = 1) -> Tensor:
        """Every rank's share, side by side. Shares may be uneven.

        A row of `x` is so many groups of columns, which each begin with this rank's share.
        """
        if self.size == 1:
            return x
        own = x.view(len(x), groups, -1)[..., : len(shares[self.rank])]
        padded = torch.nn.functional.pad(own, (0, max(map(len, shares)) - own.shape[-1]))
        parts = zip(self.gather(padded).unbind(), shares, strict=True)
        return torch.cat([part[..., : len(share)] for part, share in parts], -1).flatten(1)


class Alone(Collectives):
    """A replica of one."""

    name = "none"
    rank = 0
    size = 1
    bit_exact = True
    capturable = True

    def sum(self, x: Tensor) -> Tensor:
        return x

    def gather(self, x: Tensor) -> Tensor:
        return x[None]

    def broadcast(self, x: Tensor) -> Tensor:
        return x
