"""Guesses with a multi-token head, which reads every step's tokens just after the model has.

Its entry at a position is made from the token at the next. So the last entry of a cached prefix may
come from another continuation, which can cost a guess but changes no answer.
"""

from dataclasses import replace

import numpy as np
from torch import Tensor

from shardline_shards.backends.base import Forward
from shardline_shards.inputs.batch import Batch
from shardline_shards.inputs.chunks import Chunks, Points
from shardline_shards.inputs.slots import Slots
from shardline_shards.speculation.base import Choose, Drafting, for_drafter


class HeadDrafting(Drafting):
    def __init__(self, forward: Forward, sequences: int, most_drafts: int) -> None:
        self._forward = forward
        self._sequences, self._kept = sequences, 1 + most_drafts
        # Its results where each slot was last sampled. Any of those may be the last that stands.
        self._states: Tensor | None = None

    def guess(self, chunks: Chunks, slots: Slots, choose: Choose) -> None:
        counts = chunks.draft_counts
        if self._states is None or not counts.any():
            return
        own, last = for_drafter(chunks), chunks.ends - counts - 1  # of the real tokens

        def at(offset: int, guess: int) -> Chunks:
            return own.cut(last + offset, last + offset + (counts > guess))

        states = self._states.index_select(0, self._rows(at(-1, 0).tokens(), slots))
        for guess in range(counts.max()):
            if guess:
                going_on = slots.upload(np.flatnonzero(counts[counts >= guess] > guess))
                batch = _batch(at(guess - 1, guess), slots, states.index_select(0, going_on))
                states = self._forward(batch)
            sampled = at(guess, guess)  # where the model will sample the same token
            slots.write_after(sampled.samples(), choose(states, sampled))

    def follow(self, chunks: Chunks, slots: Slots, hidden: Tensor, ids: Tensor | None) -> None:
        batch, samples = _batch(for_drafter(chunks), slots, hidden), chunks.samples()
        if ids is None:
            self._forward(batch)
            return
        rows = slots.upload(chunks.batch_indices(samples)).long()
        batch.token_ids.index_copy_(0, rows, ids.int())
        states = self._forward(batch).index_select(0, rows)
        if self._states is None:
            self._states = states.new_zeros(self._sequences * self._kept, states.shape[1])
        self._states.index_copy_(0, self._rows(samples, slots), states)

    def _rows(self, points: Points, slots: Slots) -> Tensor:
        return slots.upload(points.slots * self._kept + points.positions % self._kept).long()


def _batch(chunks: Chunks, slots: Slots, states: Tensor) -> Batch:
    _, owners, places = chunks.tokens()
    following = slots.tokens_at(owners, places + 1)
    return replace(Batch.of(chunks, slots), token_ids=following, target_states=states)
