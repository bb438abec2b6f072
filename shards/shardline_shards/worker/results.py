"""A step that has been launched, and the reply that it comes to."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardline_proto import shard_pb2
from shardline_shards.hardware.base import Array, Mark
from shardline_shards.inputs.chunks import Chunks, Points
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
        """The chunks that fail at any of the counted points, and why."""
        sound = np.isfinite(self.picks.peaks[:, 0])
        allowed = np.isfinite(self.picks.allowed_peaks[:, 0])
        for index in (counted & ~(sound & allowed)).nonzero()[0]:
            yield int(self.points.chunks[index]), NOTHING_ALLOWED if sound[index] else NOT_FINITE


@dataclass(frozen=True, slots=True)
class Launched:
    """The readings are valid once the device reaches `done`. Only rank 0 has any."""

    step: shard_pb2.Step
    chunks: Chunks
    drafts: Array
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
        counts = np.zeros(len(self.chunks.slots), np.int64)
        if self.sampled:
            kept = self._add_samples(result, details, self.sampled)
            counts = np.bincount(self.sampled.points.chunks[kept], minlength=len(counts))
        result.token_counts.extend(counts.tolist())
        for chunk, detail in sorted(details.items()):
            detail.chunk = chunk
            result.details.append(detail)
        return result

    def _add_samples(
        self,
        result: shard_pb2.StepResult,
        details: defaultdict[int, shard_pb2.ChunkDetails],
        sampled: Reading,
    ) -> Array:
        """Returns which samples stand."""
        chunks, ids = sampled.points.chunks, sampled.picks.ids[:, 0]
        kept = _accepted(chunks, ids, self.drafts)
        for chunk, error in sampled.faults(kept):
            details[chunk].error = error
        if failed := [chunk for chunk, detail in details.items() if detail.error]:
            kept &= ~np.isin(chunks, failed)
        result.token_ids.extend(ids[kept].tolist())
        result.logprobs.extend(sampled.picks.logprobs[kept, 0].tolist())
        for index in (kept * sampled.top_n).nonzero()[0].tolist():
            details[int(chunks[index])].top.append(sampled.top(index))
        return kept


def _accepted(chunks: Array, ids: Array, drafts: Array) -> Array:
    """Which samples come before, or are, the first of their chunk to differ from its draft."""
    if not len(drafts):
        return np.ones(len(ids), bool)
    guessed = np.flatnonzero(chunks[:-1] == chunks[1:])  # all but the last sample of each chunk
    misses = np.zeros(len(ids), np.int64)
    misses[guessed + 1] = ids[guessed] != drafts
    misses = misses.cumsum()
    accepted: Array = misses == misses[chunks.searchsorted(chunks)]
    return accepted


def _add_scores(details: defaultdict[int, shard_pb2.ChunkDetails], scored: Reading) -> None:
    chunks, logprobs = scored.points.chunks, scored.picks.logprobs[:, 0]
    for chunk in np.unique(chunks).tolist():
        own = np.flatnonzero(chunks == chunk)
        if not np.isfinite(logprobs[own]).all():
            details[chunk].error = NOT_FINITE
            continue
        details[chunk].prompt_logprobs.extend(logprobs[own].tolist())
        details[chunk].prompt_ranks.extend(scored.picks.ranks[own, 0].tolist())
        if scored.top_n[own[0]]:
            details[chunk].prompt_top.extend(map(scored.top, own.tolist()))
