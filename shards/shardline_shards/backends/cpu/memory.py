"""Memory straight from the operating system, which backs a page only once it is touched."""

import contextlib
import mmap

import torch
from torch import Tensor

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_CHUNK = 128 << 20


def untouched(size: int, *, huge_pages: bool = False) -> Tensor:
    """`size` zero bytes, returned to the system with the last view of them."""
    region = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)[:size]


class Arena:
    """Lays buffers end to end on huge pages, which a small matrix could not fill alone."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            chunk = untouched(max(size, _CHUNK) + _HUGE_PAGE, huge_pages=True)
            self._free = chunk[-chunk.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken
