"""The host as a device. numpy's vectorised selection is ten times as fast as torch's."""

import ctypes
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shardline_checkpoint.host import CACHE_SHARE, available_memory
from shardline_shards.hardware.base import Array, Hardware, Mark

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Moment:
    """A mark in work that is done as soon as it is asked for."""

    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end_event: "Moment", /) -> float:
        return (end_event.seconds - self.seconds) * 1000


class Cpu(Hardware):
    device = torch.device("cpu")
    asynchronous = False
    max_logits = 1 << 22
    probe_tokens = 32
    probe_context = 1024
    cache_share = CACHE_SHARE

    def __init__(self, local_ranks: int = 1) -> None:
        self.name = _processor_name()
        self._local_ranks = local_ranks

    def upload(self, array: Array) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array))

    def download(self, tensors: Sequence[Tensor]) -> list[Array]:
        return [tensor.numpy() for tensor in tensors]

    def mark(self) -> Mark:
        return Moment()

    def spare_bytes(self, largest_step: Callable[[], object]) -> int:
        # The largest step takes seconds here, and its activations are small beside the host.
        return available_memory() // self._local_ranks

    def settle(self, largest_step: Callable[[], object]) -> None:
        # glibc gives large blocks back as soon as they are freed. Faulting them in again at every
        # step would cost the sampler more than its arithmetic does.
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it accepts
            mallopt(_M_TRIM_THRESHOLD, 256 << 20)

    def argmax(self, x: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy().argmax(-1, keepdims=True))

    def largest(self, x: Tensor, count: int) -> Tensor:
        values = -x.numpy()
        if 2 * count < values.shape[-1]:
            values.partition(count - 1)
            values = values[:, :count]
        values.sort()
        return torch.from_numpy(-values[:, :count])


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
