"""The stages in their order."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from shardline_shards.backends.reductions import Reductions
from shardline_shards.hardware.base import Array, Hardware
from shardline_shards.inputs.chunks import Points
from shardline_shards.inputs.slots import Slots
from shardline_shards.sampling import groups
from shardline_shards.sampling.adjustments import Adjuster
from shardline_shards.sampling.draws import draw
from shardline_shards.sampling.filters import filtered, surviving
from shardline_shards.sampling.settings import Settings
from shardline_shards.sampling.subset import Subset

Table = TypeVar("Table", Tensor, Array)


class Picks(NamedTuple, Generic[Table]):
    """The token after each of some positions. Each field has a row for each position."""

    ids: Table  # [n, 1], inside the vocabulary even in a row that failed
    peaks: Table  # [n, 1]: the model's best logit; the row fails unless it is finite
    allowed_peaks: Table  # [n, 1]: the same after penalties and masks
    logprobs: Table  # [n, 1]
    top_ids: Table  # [n, top_n]
    top_logprobs: Table
    ranks: Table  # [n, 1] of a scored token, from 1; [n, 0] of a sampled one


class Sampler:
    def __init__(
        self, hardware: Hardware, reductions: Reductions, settings: Settings, slots: Slots
    ) -> None:
        self._hardware = hardware
        self._reductions = reductions
        self._log_softmax = reductions.log_softmax
        self._settings = settings
        self._slots = slots
        self._adjuster = Adjuster(hardware, settings, slots)

    def sample(
        self, logits: Tensor, points: Points, top_n: int, masks: Mapping[int, bytes]
    ) -> Picks[Tensor]:
        """Choose the token after each point. It may overwrite `logits`, which is contiguous."""
        records = self._settings.records.take(points.slots)
        ids = self._hardware.argmax(logits)
        peaks = logits.gather(1, ids)
        if records["plain"].all() and not masks:
            return _unreported(ids, peaks, peaks, top_n)

        raw = Subset(self._hardware, records["raw_logprobs"])
        reports = [(raw, self._log_softmax(raw.take(logits)))] if raw else []
        logits = self._adjuster.apply(logits, points, records, masks)
        ids = self._hardware.argmax(logits)
        allowed_peaks = logits.gather(1, ids)

        processed = records["processed_logprobs"]
        random = records["temperature"] > 0
        if rows := Subset(self._hardware, processed & ~random):
            reports.append((rows, self._log_softmax(rows.take(logits))))
        if rows := Subset(self._hardware, random):
            own, own_records = groups.padded(rows.take(logits)), records[rows.indices]
            scores = (own - rows.take(allowed_peaks)).div_(rows.column(records["temperature"]))
            weights = filtered(self._hardware, self._reductions, own, scores, own_records)
            positions = points.positions[rows.indices]
            drawn = draw(self._hardware, self._reductions, weights, own_records["seed"], positions)
            ids = rows.put(ids, drawn.clamp_(max=logits.shape[-1] - 1))  # NaN may draw padding
            if some := Subset(self._hardware, processed[rows.indices]):
                logprobs = self._log_softmax(surviving(some.take(scores), some.take(weights)))
                reports.append((Subset(self._hardware, processed & random), logprobs))

        picks = _unreported(ids, peaks, allowed_peaks, top_n)
        for rows, logprobs in reports:
            picks = _report(picks, rows, logprobs, records)
        return picks

    def score(self, logits: Tensor, points: Points, top_n: int) -> Picks[Tensor]:
        """Report on the token that already follows each point."""
        ids = self._slots.tokens_at(points.slots, points.positions + 1).long()[:, None]
        known = logits.gather(1, ids)
        ranks = (logits > known).sum(-1, keepdim=True, dtype=torch.int32) + 1
        picks = _unreported(ids, known, known, top_n)._replace(ranks=ranks)
        every = Subset(self._hardware, points.chunks >= 0)
        return _report(
            picks, every, self._log_softmax(logits), self._settings.records[points.slots]
        )


def _unreported(ids: Tensor, peaks: Tensor, allowed_peaks: Tensor, top_n: int) -> Picks[Tensor]:
    top = ids.new_zeros(len(ids), top_n), peaks.new_zeros(len(ids), top_n)
    return Picks(ids, peaks, allowed_peaks, peaks.new_zeros(peaks.shape), *top, ids[:, :0])


def _report(picks: Picks[Tensor], rows: Subset, logprobs: Tensor, records: Array) -> Picks[Tensor]:
    """Fill in some rows of `picks` from those rows' distributions."""
    chosen = logprobs.gather(1, rows.take(picks.ids))
    picks = picks._replace(logprobs=rows.put(picks.logprobs, chosen))
    if not records["top_n"][rows.indices].any():
        return picks
    ids, values = groups.top(logprobs, picks.top_ids.shape[-1])
    return picks._replace(
        top_ids=rows.put(picks.top_ids, ids), top_logprobs=rows.put(picks.top_logprobs, values)
    )
