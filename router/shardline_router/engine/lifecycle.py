"""A request's way through any model: admitted or refused, timed out, drained, and recorded."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar

from shardline_router.errors import (
    Overloaded,
    QueueTimeout,
    RateLimited,
    RequestError,
    Unavailable,
)
from shardline_router.telemetry.journal import Telemetry
from shardline_router.telemetry.metrics import FAILURES, LATENCIES
from shardline_router.telemetry.request_trace import (
    SUCCESS,
    Identity,
    Progress,
    Report,
    RequestTrace,
)

LOADING, DRAINING = "loading", "draining"
_OVERLOAD_SECONDS = 5.0  # how long a refusal for load counts as news


class OpenRequest(Protocol):
    trace: RequestTrace | None  # without one, it shows only in the metrics
    identity: Identity
    error: RequestError | None  # the first that it met

    @property
    def complete(self) -> bool: ...

    def progress(self) -> Progress: ...


R = TypeVar("R", bound=OpenRequest)


class Lifecycle(ABC, Generic[R]):
    """One model's open requests. A subclass says only what they hold."""

    def __init__(self, name: str, telemetry: Telemetry, stages: Iterable[str]) -> None:
        """`stages` have series from the start. Any other gets its own when it first occurs."""
        self.name = name
        self.refusal: str | None = None  # set once it drains or closes
        self._outage: str | None = None  # set while every replica is set aside
        self.listeners: list[Callable[[str, Progress], None]] = []  # told of each outcome
        self._journal, series = telemetry
        self._open: set[R] = set()
        self._idle = asyncio.Event()
        self._overload: tuple[str | None, float] = (None, 0.0)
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

    @property
    def overload(self) -> str | None:
        """Why a request has just been turned away for load, if one has."""
        message, when = self._overload
        return message if monotonic() - when < _OVERLOAD_SECONDS else None

    def admit(self, request: R, places: int = 1) -> None:
        """Raises RequestError if the request is refused. Even then, `end` must follow."""
        if request.trace:
            self._journal.begin(request.trace, self.name, request.progress)
        self._open.add(request)
        # A pipeline that was admitted before the drain needs its steps in order to finish.
        if self.refusal and not (self.refusal == DRAINING and request.identity.is_step):
            raise Unavailable.because(self.refusal)
        if self._outage:
            raise Unavailable.because(self._outage)
        key, is_step = request.identity
        if key and not is_step:  # a key's limits have let in the pipeline, and so its steps
            key.enter(request, places, monotonic())
        self._reserve(request, places)

    def end(self, request: R, raised: Exception | None) -> Report:
        """Settle its outcome. Pass the report to `record`."""
        self._open.remove(request)
        if not self._open:
            self._idle.set()
        if isinstance(raised, RequestError):
            request.error = request.error or raised
        outcome, reason = "incomplete" if raised else "dropped", None
        if request.complete:
            outcome = SUCCESS
        elif error := request.error:
            outcome = error.kind
            if isinstance(error, Overloaded | Unavailable):  # other messages may quote a client
                reason = error.message
            if isinstance(error, Overloaded) and not isinstance(error, RateLimited):
                self._overload = reason, monotonic()
        if key := request.identity.key:
            key.leave(request, monotonic())
            key.outcomes[outcome] += not request.identity.is_step
        report = Report(self.name, outcome, request.progress(), reason)
        if request.trace:
            request.trace.report = report
        return report

    def record(self, trace: RequestTrace | None, report: Report) -> None:
        _, outcome, progress, _ = report
        if trace:
            self._journal.end(trace, report)
        for listener in self.listeners:
            listener(outcome, progress)
        self._totals[outcome].observe(progress.total)
        for stage, seconds in progress.stages.items():
            if seconds > 0:
                self._stage(str(stage)).observe(seconds)

    def close(self, reason: str) -> None:
        """Refuse every new request, and fail the open ones."""
        self.refusal = reason
        self._fail_all(reason)

    def note_outage(self, reason: str | None) -> None:
        """As `close`, until it is called with None."""
        self._outage = reason
        if reason:
            self._fail_all(reason)

    def _fail_all(self, reason: str) -> None:
        for request in self._open:
            self._fail(request, Unavailable.because(reason))

    @abstractmethod
    def _reserve(self, request: R, places: int) -> None:
        """Take its places under --max-concurrent-requests, or raise RequestError."""

    @abstractmethod
    def _fail(self, request: R, error: RequestError) -> None:
        """End its wait for the model with this error."""


async def drain(models: Collection[Lifecycle[Any]]) -> None:
    """Refuse clients, and wait until all are idle at once: a pipeline may yet call an idle one."""
    for model in models:
        model.refusal = DRAINING
    while busy := next((model for model in models if model._open), None):
        busy._idle.clear()
        await busy._idle.wait()


@contextmanager
def charging(identity: Identity, prompt_tokens: int) -> Iterator[None]:
    """Around the queueing of a request. Its key must afford it, and pays unless it is refused."""
    key, is_step = identity
    if key and not is_step:
        key.check_tokens(prompt_tokens, monotonic())
    yield
    if key:
        key.charge(prompt_tokens, 0, monotonic())


def start_queue_timeout(
    expire: Callable[[RequestError], None], limit: float | None, own: float | None = None
) -> asyncio.TimerHandle | None:
    """`limit` is --queue-timeout. A request's `own` timeout can only shorten it."""
    if not (limit or own):
        return None
    seconds = min(filter(None, (limit, own)))
    source = "--queue-timeout" if seconds == limit else "its own"
    error = QueueTimeout(f"the request waited for {seconds:g} s ({source})")
    return asyncio.get_running_loop().call_later(seconds, expire, error)
