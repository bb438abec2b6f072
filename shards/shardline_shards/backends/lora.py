"""The contract for the adapters of one matrix, which a backend keeps in numbered slots."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from shardline_checkpoint.activations import Activation


@dataclass(frozen=True)
class LoraShape:
    slots: int
    rank: int  # the largest; a multiple of RANK_STEP
    inputs: int
    heights: tuple[int, ...]  # the outputs of each piece, such as the queries, keys and values
    gated: bool = False  # the first half of the outputs are gates


class Delta(NamedTuple):
    """Adds `scale * x @ a.T @ b.T` to a piece."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [height, rank]
    scale: float


class Lora(ABC):
    """Weights are held in the backend's `dtype`, whatever the format of the matrix."""

    @abstractmethod
    def store(self, slot: int, deltas: Sequence[Delta | None]) -> None:
        """One for each piece, in place of all that the slot held. Earlier calls saw the old."""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor, slots: Tensor, activation: Activation | None) -> Tensor:
        """Add each row's adapter to `y`, the product of `x`, and then gate and activate it.

        `slots` is int32 [rows], with -1 for no adapter. `y` may be overwritten.
        """
