"""Collectives over torch.distributed. gloo and NCCL differ only in how the group is made."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]

from shardline_shards.collectives.base import Collectives
from shardline_shards.collectives.symmetric import SymmetricSums


def _address_towards(host: str) -> str:
    """This host's address on the route to another. Connecting a UDP socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


class Distributed(Collectives):
    def __init__(self, name: str, group: dist.ProcessGroup, timeout: float) -> None:
        self.name = name
        self.rank = group.rank()
        self.size = group.size()
        # A ring adds each part of a tensor in its own order, which two terms do not notice.
        self.bit_exact = self.size <= 2
        self.capturable = name == "nccl"
        self._gathers_terms = False
        self._symmetric: SymmetricSums | None = None
        self._group = group
        self._timeout = timeout

    @classmethod
    def gloo(
        cls, store: Store, rank: int, size: int, timeout: float, *, local: bool = True
    ) -> "Distributed":
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()  # type: ignore[attr-defined]
        options._timeout = timedelta(seconds=timeout)
        # The default device listens on whatever the host's name resolves to.
        if not local and (interface := os.environ.get("GLOO_SOCKET_IFNAME")):
            options._devices = [gloo.create_device(interface=interface)]
        else:
            address = "127.0.0.1" if local else _address_towards(os.environ["MASTER_ADDR"])
            options._devices = [gloo.create_device(hostname=address)]
        backend = gloo(store, rank, size, options)
        group = dist.ProcessGroup(store, rank, size)
        kind = dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(kind)
        for device in ("cpu", "cuda"):
            group._register_backend(torch.device(device), kind, backend)
        return cls("gloo", group, timeout)

    @classmethod
    def nccl(
        cls, store: Store, rank: int, size: int, timeout: float, device: torch.device
    ) -> "Distributed":
        """This becomes the process's default group."""
        # When a collective fails or passes its deadline, abort it and end the process.
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        dist.init_process_group(
            "nccl",
            store=store,
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=timeout),
            device_id=device,  # connects now, rather than inside the first step or a graph
        )
        assert dist.group.WORLD is not None
        return cls("nccl", dist.group.WORLD, timeout)

    @property
    def timeout(self) -> float:
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._timeout = seconds
        self._group.set_timeout(timedelta(seconds=seconds))

    def add_in_rank_order(self) -> None:
        """Every rank then gathers all the terms, which moves `size / 2` times the bytes."""
        self._gathers_terms, self.bit_exact = self.size > 2, True

    def try_symmetric_memory(self, device: torch.device) -> None:
        sums = SymmetricSums(self._group, device)
        self._symmetric = sums if sums.connect() else None

    def sum(self, x: Tensor) -> Tensor:
        if self._gathers_terms:
            first, *others = self.gather(x).unbind()
            return x.copy_(sum(others, first.float()))
        if self._symmetric and self._symmetric.takes(x):
            return self._symmetric.sum(x)
        dist.all_reduce(x, group=self._group)
        return x

    def gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty((self.size, *x.shape))
        dist.all_gather(list(gathered.unbind()), x.contiguous(), group=self._group)
        return gathered

    def broadcast(self, x: Tensor) -> Tensor:
        dist.broadcast(x, group=self._group, group_src=0)
        return x
