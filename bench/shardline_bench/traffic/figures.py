"""From the samples of a run to its figures, and whether they meet the goals."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardline_bench.traffic.sample import Sample
from shardline_bench.traffic.windows import Run

PERCENTILES = (50, 90, 95, 99)
LATENCIES = ("latency", "first_token", "per_token", "between_chunks")

Spread = dict[str, float]  # mean, p50 ... max, in milliseconds


class Goal(NamedTuple):
    latency: str
    statistic: str
    milliseconds: float

    @classmethod
    def parse(cls, text: str) -> "Goal":
        """`first_token:p99=200`, with an optional unit of ms or s. The default is p99."""
        statistics = "|".join(("mean", *(f"p{each}" for each in PERCENTILES), "max"))
        pattern = rf"({'|'.join(LATENCIES)})(?::({statistics}))?=(\d*\.?\d+) ?(ms|s)?"
        if not (match := re.fullmatch(pattern, text.strip().lower().replace("-", "_"))):
            raise ValueError(
                f"{text!r} is not NAME[:STATISTIC]=MILLISECONDS, with a name of "
                f"{', '.join(LATENCIES)} and a statistic of {statistics.replace('|', ', ')}"
            )
        return cls(match[1], match[2] or "p99", float(match[3]) * (1000 if match[4] == "s" else 1))

    def __str__(self) -> str:
        return f"{self.latency}:{self.statistic}={self.milliseconds:g}"


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One level. These names are those of the JSON, so a change here changes its format."""

    load: float
    stable: bool | None
    kept_up: bool
    seconds: float
    requests: int  # that succeeded: only they count in the rates and latencies
    errors: dict[str, int]
    requests_per_second: float
    tokens_per_second: float | None
    prompt_tokens: float | None  # these three are means for a request
    cached_tokens: float | None
    output_tokens: float | None
    latency_ms: dict[str, Spread]  # by the names of LATENCIES, where they can be measured
    send_lag_ms: Spread  # how late the tool itself was
    server_ms: dict[str, Spread]  # by stage; from a server's statistics there is only a mean

    def meets(self, goals: Sequence[Goal]) -> bool:
        if self.errors or not self.kept_up:
            return False
        return all(
            name in self.latency_ms and self.latency_ms[name][statistic] <= limit
            for name, statistic, limit in goals
        )


def summarise(run: Run) -> Figures:
    samples = [sample for window in run.windows for sample in window.samples]
    good = [sample for sample in samples if not sample.error]
    seconds = run.windows[-1].ended - run.windows[0].began
    tokens = sum(sample.tokens for sample in good)
    latencies: tuple[Iterable[float | None], ...] = (
        (sample.latency for sample in good),
        (sample.first_token for sample in good),
        (sample.per_token for sample in good),
        (later - earlier for sample in good for earlier, later in pairwise(sample.chunks)),
    )
    spreads = zip(LATENCIES, map(_spread, latencies), strict=True)
    return Figures(
        load=run.load.amount,
        stable=run.stable,
        kept_up=run.kept_up,
        seconds=seconds,
        requests=len(good),
        errors=dict(Counter(sample.error for sample in samples if sample.error)),
        requests_per_second=len(good) / seconds,
        tokens_per_second=tokens / seconds if tokens else None,
        prompt_tokens=_mean(sample.prompt_tokens for sample in good),
        cached_tokens=_mean(sample.cached_tokens for sample in good),
        output_tokens=tokens / len(good) if tokens else None,
        latency_ms={name: spread for name, spread in spreads if spread},
        send_lag_ms=_spread(sample.sent - sample.planned for sample in samples),
        server_ms=_reported_stages(good) or _counted_stages(run),
    )


def _reported_stages(samples: list[Sample]) -> dict[str, Spread]:
    """A request that skipped a stage counts as 0 in it, so that the means add up to the total."""
    timed = [sample.stages for sample in samples if sample.stages]
    names = dict.fromkeys(name for each in sorted(timed, key=len, reverse=True) for name in each)
    return {name: _spread(each.get(name, 0.0) / 1000 for each in timed) for name in names}


def _counted_stages(run: Run) -> dict[str, Spread]:
    before, after = run.windows[0].statistics[0], run.windows[-1].statistics[1]
    return {
        stage: {"mean": (nanoseconds - before[stage][1]) / (count - before[stage][0]) / 1e6}
        for stage, (count, nanoseconds) in after.items()
        if stage in before and count > before[stage][0]
    }


def _spread(seconds: Iterable[float | None]) -> Spread:
    values = 1000 * np.array([each for each in seconds if each is not None])
    if not values.size:
        return {}
    percentiles = {f"p{each}": float(np.percentile(values, each)) for each in PERCENTILES}
    return {"mean": float(values.mean()), **percentiles, "max": float(values.max())}


def _mean(counts: Iterable[int | None]) -> float | None:
    known = [count for count in counts if count is not None]
    return sum(known) / len(known) if known else None
