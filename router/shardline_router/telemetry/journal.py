"""The requests of every model in one router: those in progress, and the last that ended."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from shardline_router.telemetry.metrics import Series
from shardline_router.telemetry.request_log import RequestLog
from shardline_router.telemetry.request_trace import (
    RUNNING,
    SUCCESS,
    Progress,
    Report,
    RequestTrace,
)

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
    def __init__(self, otlp_endpoint: str | None = None, service_name: str = "") -> None:
        self.tracer = None
        if otlp_endpoint:
            from shardline_router.telemetry.tracer import Tracer

            self.tracer = Tracer(otlp_endpoint, service_name)
        self._log = RequestLog()
        self.models: list[Callable[[], Status]] = []
        self._running: dict[str, tuple[RequestTrace, str, Callable[[], Progress]]] = {}
        self._succeeded: OrderedDict[str, RequestTrace] = OrderedDict()
        self._failed: OrderedDict[str, RequestTrace] = OrderedDict()

    async def close(self) -> None:
        """Write the last lines, and send the last spans."""
        self._log.close()
        if self.tracer:
            await asyncio.to_thread(self.tracer.close)

    def begin(self, trace: RequestTrace, model: str, progress: Callable[[], Progress]) -> None:
        self._running[trace.id] = trace, model, progress

    def end(self, trace: RequestTrace, report: Report) -> None:
        del self._running[trace.id]
        trace_id = self.tracer.export(trace, report) if self.tracer else None
        if report.progress.batches:  # too many to keep
            trace.report = report._replace(progress=report.progress._replace(batches=()))
        kept = self._succeeded if report.outcome == SUCCESS else self._failed
        kept[trace.id] = trace
        if len(kept) > KEPT:
            kept.popitem(last=False)
        self._log.add(trace, report, trace_id)

    def find(self, id: str) -> tuple[RequestTrace, Report] | None:
        if id in self._running:
            trace, model, progress = self._running[id]
            return trace, trace.report or Report(model, RUNNING, progress())
        ended = self._succeeded.get(id) or self._failed.get(id)
        return (ended, ended.report) if ended and ended.report else None

    def recent(
        self, count: int, shown: Callable[[RequestTrace], bool] = lambda _: True
    ) -> Iterator[tuple[RequestTrace, Report]]:
        """`count` each of the oldest and newest in progress, the last successes and failures."""
        running = [trace for trace, _, _ in self._running.values()]
        ended = reversed(self._succeeded.values()), reversed(self._failed.values())
        ends = iter(running), reversed(running), *ended
        ids = dict.fromkeys(each.id for end in ends for each in islice(filter(shown, end), count))
        return filter(None, map(self.find, ids))


class Telemetry(NamedTuple):
    journal: Journal
    series: Series
