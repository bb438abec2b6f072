"""The head of a GGUF file: its metadata, and where each tensor lies.

`gguf.GGUFReader` needs the whole file on disk, and makes an array of every string, which takes many
seconds for a large vocabulary. This reads only the head, from a disk or from the Hub.
"""

import os
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from math import prod
from pathlib import Path
from typing import Any

from gguf.constants import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
)

from shardline_checkpoint.errors import SetupError

_VERSIONS = (2, 3)
_FIRST_READ = 1 << 20  # bytes; each later read doubles what is held
_LONGEST_HEAD = 1 << 28  # bytes; the largest vocabularies take a twentieth of it
_LENGTH = struct.Struct("<Q")
_NUMBERS = {  # as `struct` spells them
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class Source:
    """A file, wherever it is."""

    name: str  # for messages
    size: int
    read: Callable[[range], bytes]

    @classmethod
    def on_disk(cls, path: Path) -> "Source":
        try:
            with path.open("rb") as file:
                return cls(str(path), file.seek(0, os.SEEK_END), partial(_read_span, path))
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}.") from None


@dataclass(frozen=True)
class Stored:
    type: str  # such as Q4_K
    shape: tuple[int, ...]  # as torch has it, with a row's length last
    span: range  # of bytes in the file


@dataclass(frozen=True)
class Header:
    source: Source
    metadata: dict[str, Any]
    tensors: dict[str, Stored]
    digest: str  # of the head's bytes


def read_header(source: Source) -> Header:
    try:
        header = _Parser(source).header()
    except (ValueError, RecursionError) as error:
        raise _damaged(source, str(error)) from None
    if (end := max((t.span.stop for t in header.tensors.values()), default=0)) > source.size:
        raise _damaged(source, f"it has {source.size} bytes, and its tensors end at {end}")
    return header


def _damaged(source: Source, how: str) -> SetupError:
    return SetupError(f"{source.name} is truncated or damaged ({how}). Download it again.")


def _read_span(path: Path, span: range) -> bytes:
    with path.open("rb") as file:
        file.seek(span.start)
        return file.read(len(span))


class _Parser:
    def __init__(self, source: Source) -> None:
        self._source, self._data, self._at = source, b"", 0

    def header(self) -> Header:
        name = self._source.name
        if self._numbers("4s") != (b"GGUF",):
            raise SetupError(f"{name} is not a GGUF file: it does not begin with those letters.")
        version, tensor_count, key_count = self._numbers("IQQ")
        if version not in _VERSIONS:
            kind = f"of GGUF version {version}" if version & 0xFFFF else "big-endian"
            raise SetupError(f"{name} is {kind}. Only little-endian versions 2 and 3 load.")
        metadata = {self._string(): self._values(*self._numbers("I"))[0] for _ in range(key_count)}
        entries = [self._entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(f"its alignment is {alignment}")
        base = -(-self._at // alignment) * alignment
        tensors = {
            name: self._stored(name, kind, shape, base + offset)
            for name, shape, kind, offset in entries
        }
        if len(tensors) < len(entries):
            raise ValueError("two tensors have one name")
        return Header(self._source, metadata, tensors, sha256(self._data[: self._at]).hexdigest())

    def _entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self._string()
        shape = self._numbers("Q", *self._numbers("I"))[::-1]
        kind, offset = self._numbers("IQ")
        return name, shape, kind, offset

    def _stored(self, name: str, number: int, shape: tuple[int, ...], start: int) -> Stored:
        if number not in GGML_QUANT_SIZES:  # a fork's, or a withdrawn one; refused by this name
            return Stored(f"type {number}", shape, range(0))
        kind = GGMLQuantizationType(number)
        weights, size = GGML_QUANT_SIZES[kind]
        if not shape or not all(shape) or shape[-1] % weights:
            raise ValueError(f"{name} has shape {list(shape)}, which is not whole blocks")
        return Stored(kind.name, shape, range(start, start + prod(shape) // weights * size))

    def _values(self, number: int, count: int = 1) -> list[Any]:
        kind = GGUFValueType(number)
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind == GGUFValueType.ARRAY:
            return [self._values(*self._numbers("IQ")) for _ in range(count)]
        return list(self._numbers(_NUMBERS[kind], count))

    def _numbers(self, codes: str, count: int = 1) -> tuple[Any, ...]:
        start, self._at = self._at, self._at + struct.calcsize(f"<{codes}") * count
        self._hold(self._at)
        return struct.unpack_from(f"<{'' if count == 1 else count}{codes}", self._data, start)

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has half a million, so this loop calls as little as it can."""
        strings, at, data = [], self._at, self._data
        for _ in range(count):
            if (start := at + _LENGTH.size) > len(data):
                data = self._hold(start)
            if (at := start + _LENGTH.unpack_from(data, at)[0]) > len(data):
                data = self._hold(at)
            strings.append(data[start:at].decode(errors="replace"))
        self._at = at
        return strings

    def _hold(self, end: int) -> bytes:
        if (held := len(self._data)) < end <= min(self._source.size, _LONGEST_HEAD):
            stop = min(max(end, 2 * held, _FIRST_READ), self._source.size)
            self._data += self._source.read(range(held, stop))
        if len(self._data) < end:
            raise ValueError("its metadata has no end")
        return self._data
