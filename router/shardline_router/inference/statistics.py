"""A model's running totals, which KServe's statistics are read from."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from shardline_router.scheduling.timeline import Stage
from shardline_router.telemetry.request_trace import SUCCESS, Progress

OWN = ""
# Triton's four parts of a request's time, and the rest under a name. Any wait is `queue`.
COMPUTED = "compute_infer"
PARTS = ("queue", "compute_input", COMPUTED, "compute_output", "overhead")
_PART_OF: Mapping[str, str] = {
    **dict.fromkeys(Stage, "queue"),
    Stage.VALIDATION: "compute_input",
    **dict.fromkeys((Stage.IMAGE_ENCODING, Stage.PREFILL, Stage.DECODE, Stage.COMPUTE), COMPUTED),
    Stage.DELIVERY: "compute_output",
    Stage.OVERHEAD: "overhead",
}


@dataclass(slots=True)
class Tally:
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds


class Breakdown:
    """The time of `count` requests, by part."""

    def __init__(self) -> None:
        self.count = 0
        self.seconds = dict.fromkeys(PARTS, 0.0)


class Statistics:
    def __init__(self) -> None:
        self.last_request = 0.0  # seconds since 1970
        self.rows = 0
        self.failures = Tally()
        self.batches: defaultdict[int, Tally] = defaultdict(Tally)  # by their rows
        # Of the successes, by step of the critical path. The model's own time is under OWN.
        self.steps: defaultdict[str, Breakdown] = defaultdict(Breakdown, {OWN: Breakdown()})

    @property
    def successes(self) -> Breakdown:
        total = Breakdown()
        total.count = self.steps[OWN].count
        total.seconds = {p: sum(step.seconds[p] for step in self.steps.values()) for p in PARTS}
        return total

    def count(self, outcome: str, progress: Progress) -> None:
        self.last_request = time.time()
        if outcome != SUCCESS:
            self.failures.add(progress.total)
            return
        self.rows += _rows(progress)
        seen = set()
        for name, seconds in progress.stages.items():
            step, part = _step_and_part(name)
            breakdown = self.steps[step]
            breakdown.seconds[part] += seconds
            breakdown.count += step not in seen
            seen.add(step)

    def count_as_batch(self, outcome: str, progress: Progress) -> None:
        """For a model that runs each request by itself."""
        if outcome == SUCCESS:
            stages = progress.stages.items()
            computed = [spent for name, spent in stages if _step_and_part(name)[1] == COMPUTED]
            self.batches[_rows(progress)].add(sum(computed))


@cache
def _step_and_part(name: str) -> tuple[str, str]:
    step, _, stage = name.rpartition(".")
    return step, _PART_OF[stage]


def _rows(progress: Progress) -> int:
    return progress.counts.get("rows") or progress.counts.get("sequences", 1)
