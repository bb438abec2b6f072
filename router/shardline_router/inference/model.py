"""What every served model is to its callers, and what those that take rows have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from time import monotonic
from typing import Any

from shardline_router.config import QueueLimits
from shardline_router.engine.lifecycle import Lifecycle
from shardline_router.errors import Overloaded, RequestError
from shardline_router.inference.batching import Batching
from shardline_router.inference.request import Inference
from shardline_router.inference.statistics import Statistics
from shardline_router.inference.tensors import MOST_ROWS, Tensors, conform, row_count
from shardline_router.scheduling.standby import may_stand_by
from shardline_router.signature import Signature
from shardline_router.telemetry.journal import Meter, Status, Telemetry
from shardline_router.telemetry.metrics import STANDBY


class Model(ABC):
    name: str
    platform: str
    signature: Signature
    statistics: Statistics

    @property
    def most_rows(self) -> int:
        """In one request."""
        return MOST_ROWS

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


class RowModel(Model, Lifecycle[Inference]):
    batching: Batching[Any] | None = None

    def __init__(
        self, name: str, limits: QueueLimits, telemetry: Telemetry, stages: Iterable[str]
    ) -> None:
        super().__init__(name, telemetry, stages)
        self.statistics = Statistics()
        self._limits = limits
        self._granted = 0  # the most requests that can still be on standby
        self.listeners.append(self.statistics.count)
        telemetry.journal.models.append(self._status)
        telemetry.series.gauge(
            "shardline_concurrent_requests",
            "Requests under --max-concurrent-requests",
            lambda: len(self._open) - self._standby(),
        )
        telemetry.series.gauge(
            "shardline_standby",
            STANDBY,
            lambda: max(self._standby(), self.batching.batcher.standby if self.batching else 0),
        )

    @property
    def limits(self) -> QueueLimits:
        return self._limits

    def set_limits(self, values: Mapping[str, Any]) -> None:
        self._granted, self._limits = self._standby(), replace(self._limits, **values)
        if self.batching:
            self.batching.batcher.limits = replace(self.batching.batcher.limits, **values)
            self.batching.plan()

    def infer(self, inputs: Mapping[str, object], inference: Inference) -> Awaitable[Tensors]:
        def run() -> Awaitable[Tensors]:
            tensors = conform(inputs, self.signature.inputs)
            inference.counts["rows"] = row_count(tensors) if self.signature.has_rows else 1
            return self._run(tensors, inference)

        return self._serve(inference, run)

    @abstractmethod
    def _run(self, inputs: Tensors, inference: Inference) -> Awaitable[Tensors]: ...

    async def _serve(self, inference: Inference, run: Callable[[], Awaitable[Tensors]]) -> Tensors:
        inference.model, raised = self.name, None
        try:
            self.admit(inference)
            if key := inference.identity.key:
                inference.priority = key.bound(inference.priority)
            outputs = await run()
            inference.complete = True
            return outputs
        except Exception as error:
            raised = error
            raise
        finally:
            inference.ended = monotonic()
            report = self.end(inference, raised)
            inference.stages = report.progress.stages
            # The log and the metrics wait a turn of the loop, so that the reply does not.
            asyncio.get_running_loop().call_soon(self.record, inference.trace, report)

    def _reserve(self, inference: Inference, places: int) -> None:
        limit, key = self._limits.max_concurrent_requests, inference.identity.key
        self._granted = min(self._granted, max(len(self._open) - 1 - limit, 0))
        if len(self._open) <= limit:
            return
        others = (each.identity.key for each in self._open if each is not inference)
        if not (key and may_stand_by(Counter(others), key, 1, limit)):
            raise Overloaded(f"Model is overloaded: --max-concurrent-requests is {limit}")
        self._granted += 1

    def _standby(self) -> int:
        return max(0, min(self._granted, len(self._open) - self._limits.max_concurrent_requests))

    def _fail(self, inference: Inference, error: RequestError) -> None:
        if self.batching and inference.job:
            self.batching.fail(inference.job, error)
        elif self.batching:
            inference.error = error  # raised when its rows reach the batcher

    def _status(self) -> Status:
        cause, meters = self.batching.load() if self.batching else (None, [])
        limit, counted = self._limits.max_concurrent_requests, len(self._open) - self._standby()
        meters.append(Meter("In all", counted, limit, "--max-concurrent-requests"))
        if reason := self.unready_reason:
            cause = f"The model is not ready: {reason}"
        elif refusal := self.overload:
            cause = f"Requests are being refused because {refusal.rpartition(': ')[2]}"
        rest = "Nothing waits in its queue" if self._open else "It is idle: nothing limits it"
        return Status(self.name, f"{cause or rest}.", meters, self.statistics.rows, "rows")
