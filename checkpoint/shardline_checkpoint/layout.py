"""The slice of each checkpoint tensor that one rank holds. Sizing and loading both follow it.

The first of a pair of projections is split by rows. The second is split by columns, so that the
ranks' results add up; or by rows again, with its inputs and its results gathered. That takes twice
the collectives, but each output is one sum on one rank, and so has the same bits on any number.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from shardline_checkpoint.split import shifted, split, split_outputs

# What a matrix is for decides whether it is quantised. An embedding that is also the head is a
# "head". A router and a table of positions are "other".
Role = Literal["layer", "head", "embedding", "other"]


@dataclass(frozen=True)
class Piece:
    """Some rows of a stored matrix."""

    name: str
    outputs: int  # of the whole matrix
    rows: range
    picks: tuple[int, ...] | None = None  # those of `rows` that are kept, in order, from 0

    @classmethod
    def of(cls, name: str, outputs: int, rows: Iterable[int]) -> "Piece":
        rows = tuple(rows)
        span = range(min(rows), max(rows) + 1)
        picks = None if rows == tuple(span) else tuple(row - span.start for row in rows)
        return cls(name, outputs, span, picks)

    @property
    def height(self) -> int:
        return len(self.picks or self.rows)


@dataclass(frozen=True)
class Projection:
    """One matrix of the backend: its pieces stacked, and cut to `columns`."""

    pieces: tuple[Piece, ...]
    inputs: int  # of the whole matrix
    columns: range
    biased: bool = False
    gated: bool = False
    role: Role = "other"
    transposed: bool = False
    repeated: bool = False  # an earlier rank has the same slice, and the results are summed
    gathered: tuple[range, ...] = ()  # the inputs that each rank has, if they must be gathered

    @property
    def rows(self) -> int:
        return sum(piece.height for piece in self.pieces)

    @property
    def adds_bias(self) -> bool:
        """Of the ranks whose results are summed, only the first adds the bias."""
        return self.biased and self.columns.start == 0 and not self.repeated


@dataclass(frozen=True, kw_only=True)
class Slicer:
    """Cuts one layer's matrices for one rank. The names that it is given follow `prefix`."""

    rank: int
    ranks: int
    group_size: int  # of the weight format
    width: int  # of the residual stream
    prefix: str
    transposed: bool = False
    gathers: bool = False

    def shares(self, length: int) -> list[range]:
        if self.gathers:
            return split_outputs(length, self.ranks)
        return split(length, self.ranks, self.group_size)

    def by_rows(
        self,
        names: Sequence[str],
        parts: Sequence[tuple[int, range]],
        biased: bool = False,
        gated: bool = False,
        inputs: int | None = None,
    ) -> Projection:
        """Each part is its whole height and this rank's rows. Parts of one name lie end to end."""
        heights = dict.fromkeys(names, 0)
        placed = []
        for name, (height, rows) in zip(names, parts, strict=True):
            placed.append((name, shifted(rows, heights[name])))
            heights[name] += height
        pieces = tuple(Piece(self.prefix + name, heights[name], rows) for name, rows in placed)
        return self.stacked(pieces, biased, gated, inputs)

    def piece(self, name: str, outputs: int, rows: Iterable[int]) -> Piece:
        return Piece.of(self.prefix + name, outputs, rows)

    def stacked(
        self,
        pieces: Iterable[Piece],
        biased: bool = False,
        gated: bool = False,
        inputs: int | None = None,
    ) -> Projection:
        inputs = inputs or self.width
        return Projection(
            tuple(pieces), inputs, range(inputs), biased, gated, "layer", self.transposed
        )

    def second(self, name: str, shares: Sequence[range], biased: bool = False) -> Projection:
        """Back to the residual stream, from inputs of which each rank has a share."""
        rows = self.shares(self.width)[self.rank] if self.gathers else range(self.width)
        whole = self.by_rows([name], [(self.width, rows)], biased, inputs=shares[-1].stop)
        if self.gathers:
            return replace(whole, gathered=tuple(shares))
        return replace(whole, columns=shares[self.rank])


def table(
    name: str, outputs: int, inputs: int, rows: range | None = None, role: Role = "other"
) -> Projection:
    """Whole rows of a matrix; all of them by default."""
    pieces = (Piece(name, outputs, rows or range(outputs)),)
    return Projection(pieces, inputs, range(inputs), role=role)
