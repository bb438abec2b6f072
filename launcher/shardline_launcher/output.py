"""Stands between the server and its stdout and stderr, so that no process waits for their reader.

It takes over the descriptors themselves, which children inherit. So it also covers what does not go
through `logging`: a pipeline's `print`, or a native library's notes.
"""

import logging
import os
import select
import termios
import tty
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Condition, Lock, Thread
from time import monotonic

from shardline_checkpoint.memory_file import memory_file

log = logging.getLogger(__name__)

BACKLOG_BYTES = 1 << 20  # for each stream
LAST_LINES_SECONDS = 2.0
_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class SharedCount:
    """Any process that has inherited `fd` can read it."""

    fd: int

    def read(self) -> int:
        return int.from_bytes(os.pread(self.fd, 8, 0))

    def write(self, count: int) -> None:
        os.pwrite(self.fd, count.to_bytes(8), 0)


class OutputRelay:
    def __init__(self) -> None:
        self.dropped = SharedCount(memory_file("dropped-lines"))
        self._reported = 0
        self._counting = Lock()
        self._streams: list[Stream] = []

    def start(self) -> None:
        self._streams = [Stream(fd, self._count, self._report) for fd in (1, 2)]

    def close(self) -> None:
        """Give the last lines a moment to be read. Whatever is written later goes nowhere."""
        deadline = monotonic() + LAST_LINES_SECONDS
        for stream in self._streams:
            stream.close()
        for stream in self._streams:
            stream.writer.join(max(deadline - monotonic(), 0))

    def _count(self, lines: int) -> None:
        with self._counting:
            self.dropped.write(self.dropped.read() + lines)

    def _report(self) -> None:
        with self._counting:
            lines = self.dropped.read() - self._reported
            self._reported += lines
        if lines:
            log.warning("%d lines of output were dropped, since nothing took them", lines)


class Stream:
    """One thread takes all that is written to `fd`, and another passes it on when it can.

    The oldest lines are the ones dropped, since the last say why a server stopped.
    """

    def __init__(
        self, fd: int, on_drop: Callable[[int], None], on_recovery: Callable[[], None]
    ) -> None:
        self._fd = fd
        self._on_drop = on_drop
        self._on_recovery = on_recovery
        self._backlog: deque[bytes] = deque()  # an empty line marks the end
        self._backlog_bytes = 0
        self._has_dropped = False
        self._changed = Condition()
        self._target = os.dup(fd)
        self._source, inlet = _channel_like(fd)
        os.dup2(inlet, fd)
        os.close(inlet)
        self.writer = Thread(target=self._write_all, name="output", daemon=True)
        self.writer.start()
        Thread(target=self._read_all, name="output", daemon=True).start()

    def close(self) -> None:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), self._fd)

    def _read_all(self) -> None:
        rest = b""
        with suppress(OSError):  # how a terminal ends
            while chunk := os.read(self._source, _CHUNK_BYTES):
                lines = (rest + chunk).splitlines(keepends=True)
                is_open = not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < _CHUNK_BYTES
                rest = lines.pop() if is_open else b""
                self._keep(lines)
        self._keep([rest, b""])

    def _keep(self, lines: list[bytes]) -> None:
        with self._changed:
            self._backlog += lines
            self._backlog_bytes += sum(map(len, lines))
            while self._backlog_bytes > BACKLOG_BYTES:
                self._backlog_bytes -= len(self._backlog.popleft())
                self._drop()
            self._changed.notify()

    def _take(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._backlog)
            self._backlog_bytes -= len(self._backlog[0])
            return self._backlog.popleft()

    def _drop(self) -> None:
        self._has_dropped = True
        self._on_drop(1)

    def _write_all(self) -> None:
        while line := self._take():
            try:
                self._write(line)
            except OSError:  # the reader has gone, or the disk is full
                self._drop()
                continue
            if self._has_dropped and not self._backlog:
                self._has_dropped = False
                self._on_recovery()

    def _write(self, line: bytes) -> None:
        while line:
            try:
                line = line[os.write(self._target, line) :]
            except BlockingIOError:
                select.select([], [self._target], [])


def _channel_like(fd: int) -> tuple[int, int]:
    """Its reading and writing ends. A terminal stays one, or downloads would show no progress."""
    if not os.isatty(fd):
        return os.pipe()
    source, inlet = os.openpty()
    tty.setraw(inlet)
    termios.tcsetwinsize(inlet, termios.tcgetwinsize(fd))
    return source, inlet
