"""Copies an adapter into a temporary file without a name, where nothing else can change it."""

import mmap
import tempfile
from hashlib import sha256
from pathlib import Path

import numpy as np

from shardline_checkpoint.adapters.adapter import Adapter, Module, Span
from shardline_checkpoint.adapters.saved import WEIGHTS, checked_modules, open_weights
from shardline_checkpoint.adapters.targets import Targets
from shardline_checkpoint.errors import SetupError

# A value is infinite or NaN if all the bits of its exponent are set.
_EXPONENTS = {
    "float32": ("<u4", 0x7F800000),
    "float16": ("<u2", 0x7C00),
    "bfloat16": ("<u2", 0x7F80),
}


def read_adapter(folder: Path, targets: Targets, most_rank: int | None = None) -> Adapter:
    digest = sha256()
    try:
        with tempfile.TemporaryFile() as copy, open_weights(folder) as file:

            def keep(name: str, span: Span) -> Span:
                file.seek(span.start)
                data = file.read(span.end - span.start)
                _check_values(name, span, data)
                digest.update(span.dtype.encode())
                digest.update(data)
                return Span(span.dtype, copy.tell(), copy.tell() + copy.write(data))

            modules = []
            for name, rank, scale, a, b in checked_modules(folder, file, targets, most_rank):
                digest.update(repr((name, rank, scale)).encode())
                modules.append(Module(name, rank, scale, keep(name, a), keep(name, b)))
            copy.flush()
            data = mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise SetupError(
            f"Cannot copy {folder / WEIGHTS} to a temporary file: {error.strerror}. "
            "Point TMPDIR at a folder with room for every adapter."
        ) from None
    return Adapter(digest.digest(), tuple(modules), data)


def _check_values(name: str, span: Span, data: bytes) -> None:
    if len(data) < span.end - span.start:
        raise SetupError(f"{WEIGHTS} was overwritten while it was being read.")
    word, exponent = _EXPONENTS[span.dtype]
    if (np.frombuffer(data, word) & exponent == exponent).any():
        raise SetupError(f"Its weights for {name} hold NaN or infinity: its training diverged.")
