"""Runs the draft model before a step, to make the guesses that the step will check.

It reads every prompt, but not the tokens that are decoded with no drafts, as they are under load.
So it notes how much of each block it has, and catches up when it is next asked to guess.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardline_shards.backends.base import Forward
from shardline_shards.hardware.base import Array
from shardline_shards.inputs.batch import Batch
from shardline_shards.inputs.chunks import Chunks
from shardline_shards.inputs.slots import Slots
from shardline_shards.speculation.base import Choose, Drafting, for_drafter

CATCH_UP_TOKENS = 128  # in a step, since every stream waits for them


class ModelDrafting(Drafting):
    def __init__(self, forward: Forward, blocks: int, most_tokens: int) -> None:
        self._forward = forward
        self._most_tokens = most_tokens  # in one pass
        self._filled = np.zeros(blocks, np.int64)  # the leading positions of each that are right

    def guess(self, chunks: Chunks, slots: Slots, choose: Choose) -> None:
        size, tables = slots.block_size, slots.block_tables[-1]
        _, owners, places = chunks.tokens()
        np.minimum.at(self._filled, tables[owners, places // size], places % size)

        counts = chunks.draft_counts
        known = chunks.ends - counts  # it reads real tokens up to here
        starts, spare = known.copy(), CATCH_UP_TOKENS
        for chunk in np.flatnonzero(chunks.lengths > 1):
            table = tables[chunks.slots[chunk]]
            starts[chunk] = self._first_lacking(table, chunks.starts[chunk], size)
            # One is no debt: it never reads the last of its own guesses.
            debt = max(chunks.starts[chunk] - starts[chunk] - 1, 0)
            if debt > spare:  # its guesses stay as they came, and will miss
                known[chunk], counts[chunk] = known[chunk] - (debt - spare), 0
            spare = max(spare - debt, 0)
            self._claim(table, starts[chunk], known[chunk] + max(counts[chunk] - 1, 0), size)

        own = replace(for_drafter(chunks), sample_counts=counts.clip(max=1))
        passes = list(self._in_passes(own, starts, known))
        passes += (
            own.cut(known + n - 1, known + n - (counts <= n)) for n in range(1, counts.max())
        )
        for each in passes:
            hidden = self._forward(Batch.of(each, slots))
            if each.sample_counts.any():
                slots.write_after(each.samples(), choose(hidden, each))

    def _first_lacking(self, table: Array, at_most: int, size: int) -> int:
        filled = self._filled[table[: at_most // size + 1]]
        column = int(np.argmax(filled < size))
        return min(column * size + int(filled[column]), at_most)

    def _claim(self, table: Array, start: int, end: int, size: int) -> None:
        """From now on it counts as having those positions."""
        columns = np.arange(start // size, -(-end // size))
        np.maximum.at(self._filled, table[columns], np.minimum(end - columns * size, size))

    def _in_passes(self, chunks: Chunks, starts: Array, ends: Array) -> Iterator[Chunks]:
        """In order, since a chunk may read blocks that an earlier one fills."""
        lengths = ends - starts
        before = lengths.cumsum() - lengths
        for done in range(0, lengths.sum(), self._most_tokens):
            first = starts + (done - before).clip(0, lengths)
            last = starts + (done + self._most_tokens - before).clip(0, lengths)
            samples = chunks.sample_counts * (last == ends)
            yield replace(chunks, sample_counts=samples).cut(first, last)
