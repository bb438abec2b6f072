"""Gives a child that is already running some of the launcher's files, under the same numbers."""

import errno
import fcntl
import os
import resource
import socket
from collections.abc import Sequence

_AT_ONCE = 250  # Linux takes 253 in a message


def raise_file_limit() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def send(end: socket.socket, numbers: Sequence[int]) -> None:
    for start in range(0, len(numbers), _AT_ONCE):
        socket.send_fds(end, [b"\0"], numbers[start : start + _AT_ONCE])


def receive(end_fd: int, numbers: Sequence[int]) -> socket.socket:
    """Return the socket that they came through, which is moved out of their way."""
    raise_file_limit()  # for the launcher's high numbers
    above = max([end_fd, *numbers]) + 1
    end = socket.socket(fileno=_move(end_fd, above))
    arrived: list[int] = []
    for _ in range(0, len(numbers), _AT_ONCE):
        arrived += [_move(fd, above) for fd in socket.recv_fds(end, 1, _AT_ONCE)[1]]
    for fd, number in zip(arrived, numbers, strict=True):
        if _move(fd, number) != number:
            raise OSError(errno.EBUSY, f"descriptor {number} is in use")
    return end


def _move(fd: int, least: int) -> int:
    """To the lowest free number from `least` on."""
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD, least)
    os.close(fd)
    return moved
