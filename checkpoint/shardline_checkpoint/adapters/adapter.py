"""An adapter as the router holds it."""

import mmap
from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    """A matrix in a file."""

    dtype: str  # as torch names it
    start: int
    end: int


class Module(NamedTuple):
    """Adds `scale * x @ a.T @ b.T` to a product. a is [rank, inputs] and b [outputs, rank]."""

    name: str
    rank: int
    scale: float
    a: Span
    b: Span


@dataclass(frozen=True, eq=False)
class Adapter:
    """Its bytes last as long as it does, whatever becomes of the folder that they came from."""

    digest: bytes  # of all that affects its results
    modules: tuple[Module, ...] = field(default=(), repr=False)
    data: bytes | mmap.mmap = field(default=b"", repr=False)

    def read(self, span: Span) -> bytes:
        return self.data[span.start : span.end]
