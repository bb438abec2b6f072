"""Files that have no path and take no disk. The last descriptor to close frees one."""

import ctypes
import os

_MFD_CLOEXEC = 1


def memory_file(name: str) -> int:
    """`os.memfd_create`, which a Python built against an old glibc lacks, as conda's does."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return fd
