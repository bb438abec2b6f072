"""The batcher on the event loop: callers await their rows, and workers are handed batches."""

import asyncio
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Generic, TypeVar

from shardline_router.config import RowLimits
from shardline_router.engine.lifecycle import charging, start_queue_timeout
from shardline_router.errors import GenerationError, Overloaded, RequestError, Unavailable
from shardline_router.inference.request import Inference
from shardline_router.inference.statistics import Statistics
from shardline_router.inference.tensors import Tensors, join, take
from shardline_router.scheduling.batcher import Batcher, Job, Reason, RowBatch
from shardline_router.scheduling.timeline import Stage
from shardline_router.telemetry.journal import Meter, Telemetry
from shardline_router.telemetry.request_trace import BatchSpan

log = logging.getLogger(__name__)

Rows = TypeVar("Rows")

_SIZES = tuple(lead * 10**power for power in range(4) for lead in (1, 2, 5))
_CAUSES = {
    Stage.QUEUE_BATCH_SIZE: "batches are full: raise --max-batch-size or --num-replicas",
    Stage.QUEUE_STEP: "a batch is running: --num-replicas runs more at once",
    Stage.QUEUE_DELAY: "a batch waits to fill: lower --max-queue-delay-ms to start sooner",
}


@dataclass(eq=False)
class Ticket(Generic[Rows]):
    """A request's rows, and the way back to its caller."""

    rows: Rows
    inference: Inference
    done: asyncio.Future[None]
    outputs: dict[int, Tensors] = field(default_factory=dict)  # by each part's first row
    answered: int = 0  # rows


class Batching(Generic[Rows]):
    """`start(worker, batch)` must not wait. Its caller later calls `finish` or `batcher.retry`."""

    def __init__(
        self,
        name: str,
        limits: RowLimits,
        workers: int,
        start: Callable[[int, RowBatch[Ticket[Rows]]], None],
        statistics: Statistics,
        telemetry: Telemetry,
    ) -> None:
        self.batcher: Batcher[Ticket[Rows]] = Batcher(limits, workers)
        self._name = name
        self._start = start
        self._statistics = statistics
        self._tracing = telemetry.journal.tracer is not None
        self._soon: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        series, sizes = telemetry.series, sorted({*_SIZES, limits.max_batch_size or 1})
        self._closings = {
            reason: series.labelled(reason=reason).counter(
                "shardline_batches_total", "Batches of rows started, by why they closed"
            )
            for reason in Reason
        }
        self._rows = series.histogram("shardline_batch_rows", "Rows in each", sizes)
        self._requests = series.histogram("shardline_batch_requests", "Requests in each", sizes)
        series.gauge("shardline_queued_requests", "Requests that wait", lambda: self.batcher.queued)

    async def run(
        self, rows: Rows, row_tokens: Sequence[int], inference: Inference, kind: Hashable = None
    ) -> Tensors:
        if inference.error:
            raise inference.error
        loop, identity = asyncio.get_running_loop(), inference.identity
        ticket = Ticket(rows, inference, loop.create_future())
        inference.job = job = Job(ticket, row_tokens, inference.priority, kind, identity.key)
        limit = self.batcher.limits.queue_timeout
        timer = start_queue_timeout(partial(self._expire, job), limit, inference.queue_timeout)
        # Not at once, so that the calls made in this turn of the loop share a batch.
        self._soon = self._soon or loop.call_soon(self.plan)
        try:
            with charging(identity, sum(row_tokens)):
                self.batcher.submit(job, monotonic())
            await ticket.done
        finally:
            self.batcher.cancel(job, monotonic())
            if timer:
                timer.cancel()
        # Popped, since a ticket is in a cycle, which only the garbage collector frees.
        pieces = [ticket.outputs.pop(start) for start in sorted(ticket.outputs)]
        try:
            return pieces[0] if len(pieces) == 1 else join(pieces)
        except ValueError:
            raise GenerationError(f"{self._name} gave this request rows of two shapes") from None

    def plan(self) -> None:
        """Start whatever can start. Call it after any change to the batcher."""
        for handle in (self._soon, self._timer):
            if handle:
                handle.cancel()
        self._soon = self._timer = None
        now = monotonic()
        for worker, batch in self.batcher.plan(now):
            self._start(worker, batch)
            self._closings[batch.reason].value += 1
            self._rows.observe(batch.rows)
            self._requests.observe(batch.requests)
            if log.isEnabledFor(logging.DEBUG):
                log.debug("Batch", extra={"fields": {"model": self._name, **_facts(worker, batch)}})
        if self.batcher.delay_ends is not None:
            delay = max(self.batcher.delay_ends - now, 0.001)  # the loop's clock is no finer
            self._timer = asyncio.get_running_loop().call_later(delay, self.plan)

    def finish(self, worker: int, outputs: Tensors, calls: Sequence[Inference] = ()) -> None:
        """`outputs` have the batch's rows. `calls` are those that were made to compute them."""
        now, batch = monotonic(), self.batcher.running[worker]
        done = self.batcher.finish(worker, now)
        self.plan()  # the worker gets its next batch before the callers get their rows
        self._statistics.batches[batch.rows].add(now - batch.began)
        spans = [BatchSpan(_facts(worker, batch), batch.began, now)] if self._tracing else []
        for part, rows in done:
            ticket = part.job.payload
            ticket.outputs[part.rows.start] = take(outputs, rows)
            ticket.answered += part.size
            ticket.inference.batches += spans
            if ticket.answered == len(part.job.row_tokens) and not ticket.done.done():
                ticket.inference.calls = list(calls)  # its stages are those of its last batch
                ticket.done.set_result(None)

    def fail(self, job: Job[Ticket[Rows]], error: RequestError) -> None:
        self.batcher.cancel(job, monotonic())
        if not job.payload.done.done():
            job.payload.done.set_exception(error)

    def blame(self, worker: int, error: RequestError) -> None:
        """Its batch failed. One request's rows may be at fault, so each of several runs alone."""
        batch = self.batcher.running[worker]
        retries = batch.requests > 1 and not isinstance(error, Overloaded | Unavailable)
        for part in batch.parts:
            part.suspect = True
            if not retries:
                self.fail(part.job, error)

    def load(self) -> tuple[str | None, list[Meter]]:
        """Why requests wait, if any do, and what is in use."""
        batcher, limits = self.batcher, self.batcher.limits
        rows = sum(batch.rows for batch in batcher.running.values())
        most = limits.max_batch_size and limits.max_batch_size * len(batcher.up)
        cause = _CAUSES.get(batcher.queue.reason) if batcher.queue.reason else None
        return cause and f"Requests wait because {cause}", [
            Meter("Batch", rows, most, "--max-batch-size"),
            Meter("Queue", batcher.queued, limits.max_queued_requests, "--max-queued-requests"),
        ]

    def _expire(self, job: Job[Ticket[Rows]], error: RequestError) -> None:
        if not job.started:
            self.fail(job, error)


def _facts(worker: int, batch: RowBatch[Ticket[Rows]]) -> dict[str, str | int]:
    return {
        "rows": batch.rows,
        "requests": batch.requests,
        "tokens": batch.tokens,
        "reason": batch.reason.value,
        "replica": worker,
    }
