"""The rows of a step, and the positions that they stand for, as arrays on the host."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardline_proto import shard_pb2
from shardline_shards.hardware.base import Array


def integers(values: Collection[int]) -> Array:
    return np.fromiter(values, np.int64, len(values))


class Points(NamedTuple):
    """Some positions of a step's sequences, in the order of their rows."""

    rows: Array
    slots: Array
    positions: Array

    def piece(self, part: slice) -> "Points":
        return Points(self.rows[part], self.slots[part], self.positions[part])


_NO_POINTS = Points(*np.zeros((3, 0), np.int64))


@dataclass(frozen=True, slots=True)
class Rows:
    slots: Array
    starts: Array
    lengths: Array
    ends: Array
    sample_counts: Array
    offsets: Array  # [rows + 1]: where each row's tokens begin in the batch, then the total

    @classmethod
    def of(cls, step: shard_pb2.Step) -> "Rows":
        starts, lengths = integers(step.starts), integers(step.lengths)
        offsets = np.zeros(len(lengths) + 1, np.int64)
        lengths.cumsum(out=offsets[1:])
        counts = integers(step.sample_counts)
        return cls(integers(step.slots), starts, lengths, starts + lengths, counts, offsets)

    def before(self, ends: Array, counts: Array) -> Points:
        """For each row i, the counts[i] positions just before ends[i]."""
        rows = np.arange(len(counts)).repeat(counts)
        positions = np.arange(len(rows)) + (ends - counts.cumsum())[rows]
        return Points(rows, self.slots[rows], positions)

    def tokens(self) -> Points:
        return self.before(self.ends, self.lengths)

    def samples(self) -> Points:
        """The positions whose logits are sampled."""
        return self.before(self.ends, self.sample_counts)

    def drafts(self) -> Points:
        return self.before(self.ends, np.maximum(self.sample_counts - 1, 0))

    def below(self, limits: Array) -> Points:
        """The positions of each row i that are less than limits[i]."""
        if not np.count_nonzero(limits):  # nearly always
            return _NO_POINTS
        ends = np.minimum(self.ends, limits)
        return self.before(ends, np.maximum(ends - self.starts, 0))

    def batch_indices(self, points: Points) -> Array:
        """Where the points' tokens lie in the batch."""
        indices: Array = points.positions + (self.offsets[:-1] - self.starts)[points.rows]
        return indices
