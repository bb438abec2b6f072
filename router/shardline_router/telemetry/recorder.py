"""One model's way into the journal, and the series that count its requests whatever their end."""

from collections.abc import Callable, Iterable
from functools import cache
from time import monotonic

from shardline_router.errors import Overloaded, RequestError, Unavailable
from shardline_router.telemetry.journal import Journal
from shardline_router.telemetry.metrics import FAILURES, LATENCIES, Series
from shardline_router.telemetry.request_trace import SUCCESS, Progress, RequestTrace

_REFUSAL_SECONDS = 5.0  # how long a refusal counts as news


class Recorder:
    """`stages` have series from the start. Any other gets its own when it first occurs."""

    def __init__(self, journal: Journal, series: Series, model: str, stages: Iterable[str]) -> None:
        self.model = model
        self.tracing = journal.tracer is not None
        self._journal = journal
        self._totals = {
            outcome: series.labelled(outcome=outcome).histogram(
                "shardline_request_seconds", "Arrival to end, by outcome", LATENCIES
            )
            for outcome in (SUCCESS, *FAILURES)
        }
        self._stage = cache(
            lambda stage: series.labelled(stage=stage).histogram(
                "shardline_request_stage_seconds", "Time in a stage, whatever the end", LATENCIES
            )
        )
        for stage in stages:
            self._stage(str(stage))
        self.listeners: list[Callable[[str, Progress], None]] = []  # told of each that is counted
        self._refusal = ("", -_REFUSAL_SECONDS)

    @property
    def refusal(self) -> str | None:
        """Why a request has just been turned away for load, if one has."""
        message, when = self._refusal
        return message if monotonic() - when < _REFUSAL_SECONDS else None

    def begin(self, trace: RequestTrace, progress: Callable[[], Progress]) -> None:
        self._journal.begin(trace, self.model, progress)

    def end(self, trace: RequestTrace, outcome: str, error: RequestError | None = None) -> None:
        """Sets `visit.report`. Only the messages that cannot quote a client are kept."""
        reason = error.message if isinstance(error, Overloaded | Unavailable) else None
        self.count(outcome, self._journal.end(trace, outcome, reason), error)

    def count(self, outcome: str, progress: Progress, error: RequestError | None = None) -> None:
        """The metrics alone, for a call that is part of another request."""
        if isinstance(error, Overloaded):
            self._refusal = error.message, monotonic()
        for listener in self.listeners:
            listener(outcome, progress)
        self._totals[outcome].observe(progress.total)
        for stage, seconds in progress.stages.items():
            if seconds > 0:
                self._stage(str(stage)).observe(seconds)
