"""A step that has been launched, and the reply that it comes to."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardline_proto import shard_pb2
from shardline_shards.hardware.base import Array, Mark
from shardline_shards.inputs.chunks import Points, Rows, integers
from shardline_shards.sampling.sampler import Picks

NOT_FINITE = "The model gave logits that are not finite. A wider --dtype may avoid the overflow."
NOTHING_ALLOWED = "No token is allowed here: the grammar and min_tokens rule out every one."


@dataclass(frozen=True, slots=True)
class Reading:
    """What was picked at some points, on the host."""

    points: Points
    top_n: Array  # for each point
    picks: Picks[Array]

    def top(self, index: int) -> shard_pb2.TopTokens:
        logprobs = self.picks.top_logprobs[index, : self.top_n[index]]
        count = np.isfinite(logprobs).sum()
        ids = self.picks.top_ids[index, :count]
        return shard_pb2.TopTokens(ids=ids.tolist(), logprobs=logprobs[:count].tolist())

    def faults(self, counted: Array) -> Iterator[tuple[int, str]]:
        """The rows that fail at any of the counted points, and why."""
        sound = np.isfinite(self.picks.peaks[:, 0])
        allowed = np.isfinite(self.picks.allowed_peaks[:, 0])
        for index in (counted & ~(sound & allowed)).nonzero()[0]:
            yield int(self.points.rows[index]), NOTHING_ALLOWED if sound[index] else NOT_FINITE


@dataclass(frozen=True, slots=True)
class Launched:
    """The readings are valid once the device reaches `done`. Only rank 0 has any."""

    step: shard_pb2.Step
    rows: Rows
    sampled: Reading | None
    scored: Reading | None
    began: Mark
    forwarded: Mark
    done: Mark

    def result(self) -> shard_pb2.StepResult:
        """Wait for the device. Any thread may call this."""
        self.done.synchronize()
        result = shard_pb2.StepResult(
            epoch=self.step.epoch,
            id=self.step.id,
            forward_seconds=self.began.elapsed_time(self.forwarded) / 1000,
        )
        details: defaultdict[int, shard_pb2.ChunkDetails] = defaultdict(shard_pb2.ChunkDetails)
        if self.scored:
            _add_scores(details, self.scored)
        counts = np.zeros(len(self.rows.slots), np.int64)
        if self.sampled:
            kept = self._add_samples(result, details, self.sampled)
            counts = np.bincount(self.sampled.points.rows[kept], minlength=len(counts))
        result.token_counts.extend(counts.tolist())
        for row, detail in sorted(details.items()):
            detail.chunk = row
            result.details.append(detail)
        return result

    def _add_samples(
        self,
        result: shard_pb2.StepResult,
        details: defaultdict[int, shard_pb2.ChunkDetails],
        sampled: Reading,
    ) -> Array:
        """Returns which samples stand."""
        rows, ids = sampled.points.rows, sampled.picks.ids[:, 0]
        kept = _accepted(rows, ids, integers(self.step.draft_ids))
        for row, error in sampled.faults(kept):
            details[row].error = error
        if failed := [row for row, detail in details.items() if detail.error]:
            kept &= ~np.isin(rows, failed)
        result.token_ids.extend(ids[kept].tolist())
        result.logprobs.extend(sampled.picks.logprobs[kept, 0].tolist())
        for index in (kept * sampled.top_n).nonzero()[0].tolist():
            details[int(rows[index])].top.append(sampled.top(index))
        return kept


def _accepted(rows: Array, ids: Array, drafts: Array) -> Array:
    """Which samples come before, or are, the first of their row to differ from its draft."""
    if not len(drafts):
        return np.ones(len(ids), bool)
    guessed = np.flatnonzero(rows[:-1] == rows[1:])  # all but the last sample of each row
    misses = np.zeros(len(ids), np.int64)
    misses[guessed + 1] = ids[guessed] != drafts
    misses = misses.cumsum()
    accepted: Array = misses == misses[rows.searchsorted(rows)]
    return accepted


def _add_scores(details: defaultdict[int, shard_pb2.ChunkDetails], scored: Reading) -> None:
    rows, logprobs = scored.points.rows, scored.picks.logprobs[:, 0]
    for row in np.unique(rows).tolist():
        own = np.flatnonzero(rows == row)
        if not np.isfinite(logprobs[own]).all():
            details[row].error = NOT_FINITE
            continue
        details[row].prompt_logprobs.extend(logprobs[own].tolist())
        if scored.top_n[own[0]]:
            details[row].prompt_top.extend(map(scored.top, own.tolist()))
