"""Where images lie in a step's tokens, and the positions that follow from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shardline_proto.shard_pb2 import ImageRun
from shardline_shards.hardware.base import Array


class Piece(NamedTuple):
    """Some of a run's embeddings."""

    key: bytes
    rows: slice


@dataclass(frozen=True, slots=True)
class Images:
    rows: Tensor  # int64: the tokens of the batch that are placeholders
    values: Tensor  # [levels, placeholders, width]
    axes: Tensor  # int64 [tokens, 3]: the time, height and width of every token


class Placeholders:
    """Gathers those of a step, chunk by chunk. It corrects `positions` and `span_ends` in place."""

    def __init__(self, positions: Array, span_ends: Array) -> None:
        self.rows: list[Array] = []
        self.pieces: list[Piece] = []
        self._positions, self._span_ends = positions, span_ends
        self._cells: list[Array] = []  # for each of `rows`: how far down and across its grid

    def add(self, runs: Sequence[ImageRun], start: int, end: int, offset: int) -> None:
        """A chunk of positions `start` to `end`, which begins at `offset` in the batch."""
        places, own = np.arange(start, end), slice(offset, offset + end - start)
        self._positions[own] = places
        for run in runs:
            self._positions[own] -= (places >= run.start + run.length) * saved_positions(run)
            first, last = max(start - run.start, 0), min(end - run.start, run.length)
            if first >= last:
                continue
            cells = np.arange(first, last)
            self.rows.append(rows := cells + run.start - start + offset)
            self.pieces.append(Piece(run.key, slice(first, last)))
            self._span_ends[rows] = run.start + run.length
            if run.width:  # a whole grid has one time, which is where it begins
                self._positions[rows] -= cells
            self._cells.append(np.stack(np.divmod(cells, run.width or 1), 1) * bool(run.width))

    def axes(self) -> Array:
        axes = self._positions[:, None].repeat(3, 1)
        axes[np.concatenate(self.rows), 1:] += np.concatenate(self._cells)
        return axes


def saved_positions(run: ImageRun) -> int:
    """What follows a grid goes on from its longer side, and not from its count of tokens."""
    return run.length - max(run.width, run.length // run.width) if run.width else 0
