"""The requests of every model in one router: those in progress, and the last that ended."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from shardline_router.telemetry.request_log import RequestLog
from shardline_router.telemetry.request_trace import (
    RUNNING,
    SUCCESS,
    Progress,
    Report,
    RequestTrace,
)

if TYPE_CHECKING:
    from shardline_router.telemetry.tracer import Tracer

KEPT = 1024  # successes, and as many failures: a storm of refusals must not push out the rest


class Meter(NamedTuple):
    """Something that is in use, against its limit."""

    label: str
    used: int
    limit: int | None
    flag: str


class Status(NamedTuple):
    """One model at this moment, as /ui shows it."""

    model: str
    sentence: str  # what limits it now, and which flag changes that
    meters: list[Meter]
    produced: int  # since start-up; the page divides differences by time
    unit: str = "tokens"


class Journal:
    def __init__(self, tracer: "Tracer | None" = None) -> None:
        self.tracer = tracer
        self._log = RequestLog()
        self.models: list[Callable[[], Status]] = []
        self._running: dict[str, tuple[RequestTrace, str, Callable[[], Progress]]] = {}
        self._succeeded: OrderedDict[str, RequestTrace] = OrderedDict()
        self._failed: OrderedDict[str, RequestTrace] = OrderedDict()

    @classmethod
    def open(cls, otlp_endpoint: str | None, service_name: str) -> "Journal":
        if not otlp_endpoint:
            return cls()
        from shardline_router.telemetry.tracer import Tracer

        return cls(Tracer(otlp_endpoint, service_name))

    async def close(self) -> None:
        """Write the last lines, and send the last spans."""
        self._log.close()
        if self.tracer:
            await asyncio.to_thread(self.tracer.close)

    def begin(self, trace: RequestTrace, model: str, progress: Callable[[], Progress]) -> None:
        self._running[trace.id] = trace, model, progress

    def end(self, trace: RequestTrace, outcome: str, reason: str | None) -> Progress:
        _, model, read = self._running.pop(trace.id)
        progress = read()
        trace.report = report = Report(model, outcome, progress, reason)
        trace_id = self.tracer.export(trace, report) if self.tracer else None
        if progress.batches:  # too many to keep
            trace.report = report._replace(progress=progress._replace(batches=()))
        kept = self._succeeded if outcome == SUCCESS else self._failed
        kept[trace.id] = trace
        if len(kept) > KEPT:
            kept.popitem(last=False)
        self._log.add(trace, report, trace_id)
        return progress

    def find(self, id: str) -> tuple[RequestTrace, Report] | None:
        if id in self._running:
            trace, model, progress = self._running[id]
            return trace, Report(model, RUNNING, progress())
        ended = self._succeeded.get(id) or self._failed.get(id)
        return (ended, ended.report) if ended and ended.report else None

    def recent(self, count: int) -> Iterator[tuple[RequestTrace, Report]]:
        """`count` each of the oldest and newest in progress, the last successes and failures."""
        newest = (reversed(each) for each in (self._running, self._succeeded, self._failed))
        ids = dict.fromkeys(id for end in (self._running, *newest) for id in islice(end, count))
        return filter(None, map(self.find, ids))
