"""The dynamic batcher: requests of rows in, batches out, each with the reason why it closed.

A request that fits a batch is never split. A larger one is cut into parts that do, and each part
waits and runs by itself, as the sequences of a generation do.
"""

import sys
from collections.abc import Hashable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from typing import Generic, TypeVar

from shardline_router.config import RowLimits
from shardline_router.errors import Overloaded
from shardline_router.scheduling.budget import TokenBudget
from shardline_router.scheduling.queue import Waiter, WaitQueue, by_rank
from shardline_router.scheduling.timeline import Stage

Payload = TypeVar("Payload")


class Reason(StrEnum):
    FULL = "full"  # it has --max-batch-size rows, or the next request would pass that
    TOKENS = "tokens"  # likewise for the token budget
    DELAY_OVER = "delay_over"  # it took all that waited, once --max-queue-delay-ms had passed
    QUEUE_FULL = "queue_full"  # holding it any longer would have refused a request
    RETRY = "retry"  # its rows were in a batch that failed, or were cut again after one


class Job(Generic[Payload]):
    """One request. Only jobs of an equal `kind` can share a batch."""

    def __init__(
        self, payload: Payload, row_tokens: Sequence[int], priority: int = 0, kind: Hashable = None
    ) -> None:
        self.payload = payload
        self.row_tokens = row_tokens
        self.priority = priority
        self.kind = kind
        self.parts: list[Part[Payload]] = []
        self.queue: WaitQueue[Part[Payload]] | None = None
        self.started = False  # from then on the queue's limit and timeout do not apply


class Part(Waiter, Generic[Payload]):
    def __init__(self, job: Job[Payload], rows: slice, tokens: int, now: float) -> None:
        super().__init__(job, job.priority, now)
        self.job = job
        self.rows = rows
        self.size: int = rows.stop - rows.start
        self.tokens = tokens

    def progress(self, now: float) -> tuple[dict[Stage, float], Stage]:
        """Its seconds in each stage, and its present one. While it waits, the queue knows why."""
        if self.timeline.stage.in_queue and (queue := self.job.queue) and queue.reason:
            return queue.spent(self, now), queue.reason
        return self.timeline.seconds(now), self.timeline.stage


@dataclass(eq=False)
class RowBatch(Generic[Payload]):
    began: float
    parts: list[Part[Payload]] = field(default_factory=list)
    rows: int = 0
    tokens: int = 0
    reason: Reason = Reason.DELAY_OVER

    @property
    def requests(self) -> int:
        return len({part.job for part in self.parts})


class Batcher(Generic[Payload]):
    """Each worker, which is a replica, runs one batch at a time."""

    def __init__(self, limits: RowLimits, workers: int = 1) -> None:
        self.limits = limits
        self.budget = TokenBudget(limits.max_batch_prefill_tokens or sys.maxsize)
        self.queue: WaitQueue[Part[Payload]] = WaitQueue()
        self.waiting = 0  # requests of which no part has started
        self.up = [False] * workers
        self.running: dict[int, RowBatch[Payload]] = {}
        self.delay_ends: float | None = None  # when to call `plan` though nothing has happened
        self._most_rows = limits.max_batch_size or inf
        self._retries: list[Part[Payload]] = []  # they go first
        self._unannounced: list[int] = []

    def submit(self, job: Job[Payload], now: float) -> None:
        """Queue a request whole, or raise Overloaded. Call `plan` soon after, in either case."""
        job.parts, job.queue = list(self._cut(job, 0, len(job.row_tokens), now)), self.queue
        if not self.queue:
            self.queue.hold(Stage.QUEUE_STEP if any(self.up) else Stage.QUEUE_RESTART, now)
        for part in job.parts:
            self.queue.push(part)
        self.waiting += 1
        limit = self.limits.max_queued_requests
        if limit is not None and self.waiting > limit:
            self._assign(now, waive=True)
            if self.waiting > limit:
                self.cancel(job, now)
                raise Overloaded(f"Model is overloaded: --max-queued-requests is {limit}")

    def cancel(self, job: Job[Payload], now: float) -> None:
        """End it wherever it is. Its rows in a running batch will be ignored."""
        unfinished = [part for part in job.parts if not part.ended]
        if unfinished and not job.started:
            self.waiting -= 1
        for part in unfinished:
            if part.timeline.stage.in_queue:
                self.queue.remove(part, now)
            elif part.timeline.stage is Stage.RESTART:
                self._retries.remove(part)
            part.timeline.enter(Stage.DELIVERY, now)

    def plan(self, now: float) -> list[tuple[int, RowBatch[Payload]]]:
        """The batches to start, each with its worker."""
        self._assign(now, waive=False)
        workers, self._unannounced = self._unannounced, []
        return [(worker, self.running[worker]) for worker in workers]

    def finish(self, worker: int, now: float) -> list[tuple[Part[Payload], slice]]:
        """The parts that are still wanted, each with its rows in the batch."""
        self.budget.succeed(self.running[worker].tokens)
        done, offset = [], 0
        for part in self.running.pop(worker).parts:
            if not part.ended:
                part.timeline.enter(Stage.DELIVERY, now)
                done.append((part, slice(offset, offset + part.size)))
            offset += part.size
        return done

    def retry(self, worker: int, now: float) -> list[Part[Payload]]:
        """Take back a worker's batch, if it has one, and return the parts that will run again."""
        parts = Worker(self, worker).running()
        self.running.pop(worker, None)
        self._unannounced = [other for other in self._unannounced if other != worker]
        for part in parts:
            part.timeline.enter(Stage.RESTART, now)
        self._retries = sorted(self._retries + parts, key=by_rank)
        return parts

    def _fit_head(self, now: float) -> None:
        """The part that goes next may have been cut for a larger budget."""
        part = self._retries[0] if self._retries else self.queue.head
        if part.size == 1 or part.tokens <= self.budget.tokens:
            return
        if not self._retries:
            self.queue.remove(part, now)
            part.timeline.enter(Stage.RESTART, now)
        pieces = list(self._cut(part.job, part.rows.start, part.rows.stop, part.submitted))
        for piece in pieces:
            piece.rank, piece.timeline = part.rank, deepcopy(part.timeline)
            piece.crashes, piece.suspect = part.crashes, part.suspect
        place = part.job.parts.index(part)
        part.job.parts[place : place + 1] = self._retries[:1] = pieces

    def _cut(self, job: Job[Payload], start: int, stop: int, now: float) -> Iterator[Part[Payload]]:
        tokens = 0
        for row in range(start, stop):
            full = row - start == self._most_rows
            if row > start and (full or tokens + job.row_tokens[row] > self.budget.tokens):
                yield Part(job, slice(start, row), tokens, now)
                start, tokens = row, 0
            tokens += job.row_tokens[row]
        yield Part(job, slice(start, stop), tokens, now)

    def _assign(self, now: float, *, waive: bool) -> None:
        self.delay_ends = None
        if not any(self.up):
            self.queue.hold(Stage.QUEUE_RESTART, now)
        for worker, up in enumerate(self.up):
            if not up or worker in self.running or not (self._retries or self.queue):
                continue
            self._fit_head(now)
            batch = self._gather(now)
            if batch.reason is Reason.DELAY_OVER:
                due = min(part.submitted for part in batch.parts) + self.limits.max_queue_delay
                if now < due and not waive:
                    self.delay_ends = due
                    self.queue.hold(Stage.QUEUE_DELAY, now)
                    return
                batch.reason = Reason.QUEUE_FULL if now < due else batch.reason
            self._start(worker, batch, now)

    def _gather(self, now: float) -> RowBatch[Payload]:
        """The most urgent part, and those of its kind behind it, until one is too big."""
        batch: RowBatch[Payload] = RowBatch(now)
        for part in self._retries or self.queue:
            if batch.parts:
                first = batch.parts[0]
                if part.job.kind != first.job.kind or part.suspect or first.suspect:
                    continue
                if batch.rows + part.size > self._most_rows:
                    batch.reason = Reason.FULL
                    break
                if batch.tokens + part.tokens > self.budget.tokens:
                    batch.reason = Reason.TOKENS
                    break
            batch.parts.append(part)
            batch.rows += part.size
            batch.tokens += part.tokens
            if batch.rows == self._most_rows or batch.tokens >= self.budget.tokens:
                batch.reason = Reason.FULL if batch.rows == self._most_rows else Reason.TOKENS
                break
        if self._retries:
            batch.reason = Reason.RETRY
        return batch

    def _start(self, worker: int, batch: RowBatch[Payload], now: float) -> None:
        for part in batch.parts:
            if batch.reason is Reason.RETRY:
                self._retries.remove(part)
            else:
                self.queue.remove(part, now)
            part.timeline.enter(Stage.COMPUTE, now)
            self.waiting -= not part.job.started
            part.job.started = True
        self.queue.hold(Stage.QUEUE_BATCH_SIZE if self.queue else Stage.QUEUE_STEP, now)
        self.running[worker] = batch
        self._unannounced.append(worker)


@dataclass(frozen=True)
class Worker(Generic[Payload]):
    """One of a batcher's replicas, as a `Workload`."""

    batcher: Batcher[Payload]
    index: int

    def running(self) -> list[Part[Payload]]:
        batch = self.batcher.running.get(self.index)
        return [part for part in batch.parts if not part.ended] if batch else []

    def shrink(self) -> bool:
        batch = self.batcher.running.get(self.index)
        if batch is None or batch.rows == 1:
            return False
        self.batcher.budget.fail(batch.tokens)
        return True

    def cancel(self, waiter: Part[Payload], now: float) -> None:
        self.batcher.cancel(waiter.job, now)

    def close(self, now: float) -> list[Part[Payload]]:
        self.batcher.up[self.index] = False
        return self.batcher.retry(self.index, now)
