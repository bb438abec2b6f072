"""What every served model is to its callers, and what those that take rows have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from time import monotonic
from typing import Any

from shardline_router.config import QueueLimits
from shardline_router.engine.lifecycle import Lifecycle
from shardline_router.errors import Overloaded, RequestError
from shardline_router.inference.batching import Batching
from shardline_router.inference.request import Inference
from shardline_router.inference.statistics import Statistics
from shardline_router.inference.tensors import MOST_ROWS, Tensors, conform, row_count
from shardline_router.signature import Signature
from shardline_router.telemetry.journal import Meter, Status, Telemetry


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


class RowModel(Model, Lifecycle[Inference]):
    batching: Batching[Any] | None = None

    def __init__(
        self, name: str, limits: QueueLimits, telemetry: Telemetry, stages: Iterable[str]
    ) -> None:
        super().__init__(name, telemetry, stages)
        self.statistics = Statistics()
        self._limits = limits
        self.listeners.append(self.statistics.count)
        telemetry.journal.models.append(self._status)
        telemetry.series.gauge(
            "shardline_concurrent_requests",
            "Requests under --max-concurrent-requests",
            lambda: len(self._open),
        )

    @property
    def limits(self) -> QueueLimits:
        return self._limits

    def infer(self, inputs: Mapping[str, object], inference: Inference) -> Awaitable[Tensors]:
        def run() -> Awaitable[Tensors]:
            tensors = conform(inputs, self.signature.inputs)
            inference.counts["rows"] = row_count(tensors)
            return self._run(tensors, inference)

        return self._serve(inference, run)

    @abstractmethod
    def _run(self, inputs: Tensors, inference: Inference) -> Awaitable[Tensors]: ...

    async def _serve(self, inference: Inference, run: Callable[[], Awaitable[Tensors]]) -> Tensors:
        inference.model, raised = self.name, None
        try:
            self.admit(inference)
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
        if len(self._open) > (limit := self._limits.max_concurrent_requests):
            raise Overloaded(f"Model is overloaded: --max-concurrent-requests is {limit}")

    def _fail(self, inference: Inference, error: RequestError) -> None:
        if self.batching and inference.job:
            self.batching.fail(inference.job, error)
        elif self.batching:
            inference.error = error  # raised when its rows reach the batcher

    def _status(self) -> Status:
        cause, meters = self.batching.load() if self.batching else (None, [])
        limit = self._limits.max_concurrent_requests
        meters.append(Meter("In all", len(self._open), limit, "--max-concurrent-requests"))
        if reason := self.unready_reason:
            cause = f"The model is not ready: {reason}"
        elif refusal := self.overload:
            cause = f"Requests are being refused because {refusal.rpartition(': ')[2]}"
        rest = "Nothing waits in its queue" if self._open else "It is idle: nothing limits it"
        return Status(self.name, f"{cause or rest}.", meters, self.statistics.rows, "rows")
