"""A step's chunks, which are one run of positions from each of its sequences, on the host."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from shardline_proto import shard_pb2
from shardline_shards.hardware.base import Array


def integers(values: Collection[int]) -> Array:
    return np.fromiter(values, np.int64, len(values))


class Points(NamedTuple):
    """Some positions of a step's sequences, in the order of their chunks."""

    chunks: Array
    slots: Array
    positions: Array

    def piece(self, part: slice) -> "Points":
        return Points(self.chunks[part], self.slots[part], self.positions[part])


_NO_POINTS = Points(*np.zeros((3, 0), np.int64))


@dataclass(frozen=True, slots=True)
class Chunks:
    slots: Array
    starts: Array
    lengths: Array
    ends: Array
    sample_counts: Array
    offsets: Array  # [chunks + 1]: where each chunk's tokens begin in the batch, then the total
    state_reads: Array  # as in the step: both are empty unless a cache group is recurrent
    state_writes: Array

    @classmethod
    def of(cls, step: shard_pb2.Step) -> "Chunks":
        starts, lengths = integers(step.starts), integers(step.lengths)
        offsets = np.zeros(len(lengths) + 1, np.int64)
        lengths.cumsum(out=offsets[1:])
        slots, counts = integers(step.slots), integers(step.sample_counts)
        states = integers(step.state_reads), integers(step.state_writes)
        return cls(slots, starts, lengths, starts + lengths, counts, offsets, *states)

    @property
    def draft_counts(self) -> Array:
        counts: Array = np.maximum(self.sample_counts - 1, 0)
        return counts

    def cut(self, starts: Array, ends: Array) -> "Chunks":
        """Those positions of each, without the chunks that this leaves empty. None has a state."""
        kept = starts < ends
        lengths = (ends - starts)[kept]
        return replace(
            self,
            slots=self.slots[kept],
            starts=starts[kept],
            lengths=lengths,
            ends=ends[kept],
            sample_counts=self.sample_counts[kept],
            offsets=np.append(0, lengths.cumsum()),
        )

    def before(self, ends: Array, counts: Array) -> Points:
        """For each chunk i, the counts[i] positions just before ends[i]."""
        chunks = np.arange(len(counts)).repeat(counts)
        positions = np.arange(len(chunks)) + (ends - counts.cumsum())[chunks]
        return Points(chunks, self.slots[chunks], positions)

    def tokens(self) -> Points:
        return self.before(self.ends, self.lengths)

    def samples(self) -> Points:
        """The positions whose logits are sampled."""
        return self.before(self.ends, self.sample_counts)

    def drafts(self) -> Points:
        return self.before(self.ends, self.draft_counts)

    def below(self, limits: Array) -> Points:
        """The positions of each chunk i that are less than limits[i]."""
        if not np.count_nonzero(limits):  # nearly always
            return _NO_POINTS
        ends = np.minimum(self.ends, limits)
        return self.before(ends, np.maximum(ends - self.starts, 0))

    def state_blocks(self) -> Array:
        """For each token, the block that gets the state after it, or -1."""
        chunks, positions, blocks = self.state_writes.reshape(-1, 3).T
        found = np.full(self.offsets[-1], -1)
        found[self.batch_indices(Points(chunks, self.slots[chunks], positions))] = blocks
        return found

    def batch_indices(self, points: Points) -> Array:
        """Where the points' tokens lie in the batch."""
        indices: Array = points.positions + (self.offsets[:-1] - self.starts)[points.chunks]
        return indices
