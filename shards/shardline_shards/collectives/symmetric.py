"""Small sums through torch's symmetric memory: one kernel reads every rank's terms over NVLink.

That takes one exchange, where NCCL's ring takes several. The terms are added in rank order, so
every rank gets the same bits.
"""

import logging
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _symmetric_memory as symmetric_memory

from shardline_checkpoint.errors import first_line

log = logging.getLogger(__name__)

_READ_BYTES = 2 << 20  # by each rank, at most. A ring moves fewer, and so wins with more
_DTYPES = (torch.bfloat16, torch.float32)  # the kernel has no float16
_ALIGNMENT = 16


class SymmetricSums:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device = group, device
        self._buffer = torch.empty(0)

    def connect(self) -> bool:
        """Whether it works on every rank. All must call this."""
        return all(map(self._passes, (self._allocate, self._map, self._check)))

    def takes(self, x: Tensor) -> bool:
        fits = 0 < x.nbytes <= self._buffer.nbytes and x.nbytes % _ALIGNMENT == 0
        return fits and x.dtype in _DTYPES

    def sum(self, x: Tensor) -> Tensor:
        shared = self._buffer.view(x.dtype)[: x.numel()].view(x.shape)
        add = torch.ops.symm_mem.one_shot_all_reduce_copy
        total: Tensor = add(shared, x.contiguous(), "sum", self._group.group_name)
        return total

    def _passes(self, stage: Callable[[], None]) -> bool:
        """No rank may go on alone, or it would wait for the others in the next stage."""
        failures = torch.zeros(1, device=self._device)
        try:
            stage()
        except RuntimeError as error:
            log.info("Small sums go through NCCL, and not symmetric memory: %s", first_line(error))
            failures += 1
        dist.all_reduce(failures, group=self._group)
        return not failures.item()

    def _allocate(self) -> None:
        floats = _READ_BYTES // self._group.size() // _ALIGNMENT * _ALIGNMENT // 4
        self._buffer = symmetric_memory.empty(floats, dtype=torch.float32, device=self._device)

    def _map(self) -> None:
        # The kernel waits on atomics in its peers' memory, which PCIe need not carry. Multicast
        # is not used, but is torch's one sign of a link that does.
        if not symmetric_memory.rendezvous(self._buffer, self._group).multicast_ptr:
            raise RuntimeError("the GPUs have no multicast, which takes Hopper and an NVSwitch")

    def _check(self) -> None:
        signs = torch.arange(1024, device=self._device) % 3 - 1
        totals = [self.sum(signs.to(dtype) * (self._group.rank() + 1)) for dtype in _DTYPES]
        if not all((each == signs * sum(range(self._group.size() + 1))).all() for each in totals):
            raise RuntimeError("a trial gave the wrong sum")
