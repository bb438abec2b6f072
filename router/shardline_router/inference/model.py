"""What every served model is to its callers, and the bookkeeping of those that take rows."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from time import monotonic
from typing import Any, NamedTuple

from shardline_router.config import QueueLimits
from shardline_router.errors import Overloaded, RequestError, Unavailable
from shardline_router.inference.request import Inference
from shardline_router.inference.statistics import Statistics
from shardline_router.inference.tensors import MOST_ROWS, Tensors, conform, row_count
from shardline_router.signature import Signature
from shardline_router.telemetry.journal import Journal, Meter, Status
from shardline_router.telemetry.metrics import Series
from shardline_router.telemetry.recorder import Recorder
from shardline_router.telemetry.request_trace import SUCCESS, Progress, Report


class Model(ABC):
    name: str
    platform: str
    signature: Signature
    statistics: Statistics
    most_rows = MOST_ROWS  # in one request

    @property
    @abstractmethod
    def limits(self) -> QueueLimits: ...

    @property
    @abstractmethod
    def unready_reason(self) -> str | None: ...

    @abstractmethod
    def infer(self, inputs: Mapping[str, object], inference: Inference) -> Awaitable[Tensors]:
        """Raises RequestError. Cancelling it gives up all that the request holds."""

    def takes(self, *names: str) -> bool:
        """Whether these are just the inputs that it needs."""
        needed = {name for name, spec in self.signature.inputs.items() if not spec.optional}
        return needed == set(names)

    def gives_floats(self, name: str) -> bool:
        spec = self.signature.outputs.get(name)
        return spec is not None and spec.datatype.startswith("FP")

    def card(self) -> dict[str, object]:
        """What /info says of it."""
        return dict(vars(self.limits))


class Telemetry(NamedTuple):
    journal: Journal
    series: Series


class RowModel(Model):
    """Holds --max-concurrent-requests, and records every request whatever its end."""

    def __init__(
        self, name: str, limits: QueueLimits, telemetry: Telemetry, stages: Iterable[str]
    ) -> None:
        self.name = name
        self.statistics = Statistics()
        self.refusal: str | None = None  # why clients are turned away; pipelines may still call
        self._limits = limits
        self._open = 0
        self._idle = asyncio.Event()
        self._recorder = Recorder(telemetry.journal, telemetry.series, name, stages)
        self._recorder.listeners.append(self.statistics.count)
        telemetry.journal.models.append(self._status)
        telemetry.series.gauge(
            "shardline_concurrent_requests",
            "Requests under --max-concurrent-requests",
            lambda: self._open,
        )

    @property
    def limits(self) -> QueueLimits:
        return self._limits

    def infer(self, inputs: Mapping[str, object], inference: Inference) -> Awaitable[Tensors]:
        return self._recorded(inference, self._check_and_run, inputs)

    async def drained(self) -> None:
        while self._open:
            self._idle.clear()
            await self._idle.wait()

    @abstractmethod
    def close(self, reason: str) -> None:
        """Fail whatever waits."""

    @abstractmethod
    def _run(self, inputs: Tensors, inference: Inference) -> Awaitable[Tensors]: ...

    @abstractmethod
    def _load(self) -> tuple[str | None, list[Meter]]:
        """Why requests wait, if any do, and what is in use."""

    def _check_and_run(
        self, inputs: Mapping[str, object], inference: Inference
    ) -> Awaitable[Tensors]:
        tensors = conform(inputs, self.signature.inputs)
        inference.counts["rows"] = row_count(tensors)
        return self._run(tensors, inference)

    async def _recorded(
        self,
        inference: Inference,
        run: Callable[[Any, Inference], Awaitable[Tensors]],
        inputs: object,
    ) -> Tensors:
        final: Progress | None = None
        inference.model = self.name
        if trace := inference.trace:
            self._recorder.begin(trace, lambda: final or inference.progress(monotonic()))
        outcome, error = "dropped", None
        self._open += 1
        try:
            if trace and self.refusal:
                raise Unavailable.because(self.refusal)
            if self._open > (limit := self._limits.max_concurrent_requests):
                raise Overloaded(f"Model is overloaded: --max-concurrent-requests is {limit}")
            outputs = await run(inputs, inference)
            outcome = SUCCESS
            return outputs
        except RequestError as failure:
            outcome, error = failure.kind, failure
            raise
        except Exception:
            outcome = "incomplete"
            raise
        finally:
            self._open -= 1
            self._idle.set()
            inference.ended = monotonic()
            final = inference.progress(inference.ended)
            inference.stages = final.stages
            # The log and the metrics wait a turn of the loop, so that the reply does not.
            soon = asyncio.get_running_loop().call_soon
            if trace:
                trace.report = Report(self.name, outcome, final)
                soon(self._recorder.end, trace, outcome, error)
            else:
                soon(self._recorder.count, outcome, final, error)

    def _status(self) -> Status:
        cause, meters = self._load()
        limit = self._limits.max_concurrent_requests
        meters.append(Meter("In all", self._open, limit, "--max-concurrent-requests"))
        if reason := self.unready_reason:
            cause = f"The model is not ready: {reason}"
        elif refusal := self._recorder.refusal:
            cause = f"Requests are being refused because {refusal.rpartition(': ')[2]}"
        rest = "Nothing waits in its queue" if self._open else "It is idle: nothing limits it"
        return Status(self.name, f"{cause or rest}.", meters, self.statistics.rows, "rows")
