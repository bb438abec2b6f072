"""Collectives through shared memory, between CPU ranks of one Linux host.

Rank 0 makes a memory file that has no name, and the others open it through /proc, which only the
same user may do. The system frees it when the last rank is gone, however that happens.
Importing this raises ImportError if the kernels were not built.
"""

import mmap
import os
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.host import spin_seconds
from shardline_checkpoint.memory_file import memory_file
from shardline_shards import _kernels
from shardline_shards.backends.cpu.replay import new_rows, submit
from shardline_shards.collectives.base import Collectives


class SharedMemory(Collectives):
    """`timeout` is in seconds, and bounds every wait, that for the others to join included."""

    name = "shm"
    bit_exact = True

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size = rank, size
        length = _kernels.Exchange.region_bytes(size)
        file = _create(store, length) if rank == 0 else _open(store, timeout)
        try:
            self._region = torch.frombuffer(mmap.mmap(file, length), dtype=torch.uint8)
            self._exchange = _kernels.Exchange(
                self._region.data_ptr(), rank, size, timeout, spin_seconds()
            )
            self.sum(torch.zeros(1))  # rank 0 keeps the file open until every rank has it
        finally:
            os.close(file)

    @property
    def timeout(self) -> float:
        return self._exchange.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._exchange.timeout = seconds

    def sum(self, x: Tensor) -> Tensor:
        """In float32 and in rank order, so that every rank gets the same bits."""
        if x.dtype != torch.float32 or x.dim() != 2 or not x.is_contiguous():
            return self.sum(x.float().contiguous().view(1, x.numel())).view(x.shape).to(x.dtype)
        submit(self._exchange.sum(x.data_ptr(), x.shape[1]), x, self)
        return x

    def gather(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        out = x.new_empty(self.size, *x.shape)
        self._exchange.gather(x.data_ptr(), out.data_ptr(), x.nbytes)
        return out

    def gather_columns(self, x: Tensor, shares: Sequence[range], groups: int = 1) -> Tensor:
        if x.dtype != torch.float32 or not x.is_contiguous():
            return super().gather_columns(x, shares, groups)
        widths = list(map(len, shares))
        out = new_rows(x, groups * sum(widths))
        ends = x.data_ptr(), x.shape[1] // groups, out.data_ptr()
        submit(self._exchange.gather_columns(*ends, widths, groups), x, self)
        return out

    def broadcast(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        self._exchange.broadcast(x.data_ptr(), x.nbytes)
        return x


_KEY = "shared memory"


def _create(store: Store, length: int) -> int:
    # On another host or in another container, the same path may lead to some other file.
    name = f"shardline-{os.urandom(16).hex()}"
    file = memory_file(name)
    os.fchmod(file, 0o600)
    os.ftruncate(file, length)
    store.set(_KEY, f"/proc/{os.getpid()}/fd/{file} {name}")
    return file


def _open(store: Store, timeout: float) -> int:
    try:
        store.wait([_KEY], timedelta(seconds=timeout))
    except RuntimeError as error:
        raise TimeoutError(f"rank 0 did not share its memory within {timeout:g} s") from error
    path, name = store.get(_KEY).decode().split()
    try:
        if name not in os.readlink(path):  # noqa: PTH115
            raise FileNotFoundError(f"{path} is another file")
        return os.open(path, os.O_RDWR)
    except OSError as error:
        raise SetupError(
            f"Cannot open the shared memory of rank 0 ({error}). If that rank is still running, "
            "it is on another host or under another user: use --collectives gloo."
        ) from error
