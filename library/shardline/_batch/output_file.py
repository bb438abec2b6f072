"""Writes results in the order of their requests, so the file is its own record of progress."""

import fcntl
import json
from collections.abc import Iterator
from typing import BinaryIO

from shardline._errors import Error
from shardline._results import Json


class OutputFile:
    def __init__(self, file: BinaryIO) -> None:
        """`file` is open to read and to append."""
        self._file = file
        self.written = 0
        self.failed = 0
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another batch is writing {file.name}") from None

    def resume(self, ids: Iterator[str]) -> None:
        """Count the results that are there, and drop the last if a kill cut it short."""
        self._file.seek(0)
        end = 0
        for line in self._file:
            head = _encode({"id": next(ids, None)}).removesuffix(b"}\n")
            if not line.startswith(head) and not head.startswith(line):
                raise Error(
                    f"line {self.written + 1} of {self._file.name} is not a result of these "
                    "requests and options. Remove that file, or name another"
                )
            if line.endswith(b"\n"):
                end += len(line)
                self._count(line)
        self._file.truncate(end)

    def write(self, result: Json) -> None:
        """`id` is its first key, and `error` its last."""
        line = _encode(result)
        self._file.write(line)
        self._file.flush()
        self._count(line)

    def _count(self, line: bytes) -> None:
        self.written += 1
        self.failed += not line.rstrip().endswith(b'"error":null}')


def _encode(result: Json) -> bytes:
    return json.dumps(result, separators=(",", ":")).encode() + b"\n"
