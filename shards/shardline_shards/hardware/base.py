"""The contract between the code that runs steps and the device that it runs on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]


class Mark(Protocol):
    """A place in the device's queue of work. This is the interface of a CUDA event."""

    def query(self) -> bool:
        """Whether the device has reached it."""

    def synchronize(self) -> None:
        """Wait until the device reaches it."""

    def elapsed_time(self, end_event: Any, /) -> float:
        """Milliseconds until a later mark. The device has reached both."""


class Hardware(ABC):
    """No method that a step calls waits for the device."""

    device: torch.device
    name: str
    asynchronous: bool  # work is still running when the call that asked for it returns
    max_logits: int  # how many to hold at once
    # The chunks that warm-up times: long enough to be bound by arithmetic, and deep enough for
    # attention to show.
    probe_tokens: int
    probe_context: int
    # Of the memory that is free once the model is loaded, what the cache takes by default.
    cache_share: float
    restart_margin_bytes: int = 0  # what a default cache leaves besides

    @abstractmethod
    def upload(self, array: Array) -> Tensor:
        """The array on the device. Nobody may change the array afterwards."""

    @abstractmethod
    def download(self, tensors: Sequence[Tensor]) -> list[Array]:
        """The tensors on the host, valid once the device reaches the next mark."""

    @abstractmethod
    def mark(self) -> Mark:
        """Mark the end of the work asked for so far."""

    @abstractmethod
    def spare_bytes(self, largest_step: Callable[[], object]) -> int:
        """The memory that this rank can give to its cache and still run its largest step.

        What `largest_step` returns stays in memory until that has been measured.
        """

    @abstractmethod
    def settle(self, largest_step: Callable[[], object]) -> None:
        """With the cache in place, make sure that steps will find the memory that they need."""

    # Selection, over the rows of a float32 matrix. Each result is uniquely defined.

    def argmax(self, x: Tensor) -> Tensor:
        """[rows, 1]: where each row first has NaN, or else its largest value."""
        return x.argmax(-1, keepdim=True)

    def largest(self, x: Tensor, count: int) -> Tensor:
        """[rows, count]: each row's largest values, descending."""
        if 8 * count < x.shape[-1]:
            return x.topk(count).values
        return x.sort(descending=True).values[:, :count]
