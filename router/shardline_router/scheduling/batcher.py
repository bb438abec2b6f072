"""The dynamic batcher: requests of rows in, batches out, each with the reason why it closed.

A request that fits a batch is never split. A larger one is cut into parts that do. Each part after
its first joins the queue only when a worker is free, so what has arrived meanwhile goes before it.
"""

import sys
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from typing import Generic, TypeVar

from shardline_router.config import RowLimits
from shardline_router.errors import Overloaded
from shardline_router.scheduling.accounts import Key
from shardline_router.scheduling.budget import TokenBudget
from shardline_router.scheduling.queue import Waiter, WaitQueue, by_rank
from shardline_router.scheduling.standby import may_stand_by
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
        self,
        payload: Payload,
        row_tokens: Sequence[int],
        priority: int = 0,
        kind: Hashable = None,
        key: Key = None,
    ) -> None:
        self.payload = payload
        self.row_tokens = row_tokens
        self.priority = priority
        self.kind = kind
        self.key = key
        self.parts: list[Part[Payload]] = []  # those cut so far
        self.queue: WaitQueue[Part[Payload]] | None = None
        self.started = False  # from then on the queue's limit and timeout do not apply


class Part(Waiter, Generic[Payload]):
    def __init__(self, job: Job[Payload], rows: slice, tokens: int, now: float) -> None:
        self.size: int = rows.stop - rows.start
        # A pipeline's rows have no tokens, and count as one each.
        super().__init__(job, job.priority, now, job.key, tokens or self.size)
        self.job = job
        self.rows = rows
        self.tokens = tokens
        self.earlier: dict[Stage, float] = {}  # how its request spent the time until it was cut

    def progress(self, now: float) -> tuple[dict[Stage, float], Stage]:
        """The seconds in each stage since its request came, and the stage that it is in."""
        own, stage = self.timeline.seconds(now), self.timeline.stage
        if stage.in_queue and (queue := self.job.queue):
            own, stage = queue.spent(self, now), self.lane.reasons.stage
        seconds = dict(self.earlier)
        for each, spent in own.items():
            seconds[each] = seconds.get(each, 0.0) + spent
        return seconds, stage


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
        self._waiting: Counter[Key] = Counter()
        self._granted = 0  # the most that can still be on standby
        self._retries: list[Part[Payload]] = []  # they go first
        self._between_parts: list[Job[Payload]] = []  # with rows to cut, and no part in the queue
        self._unannounced: list[int] = []

    @property
    def standby(self) -> int:
        """Requests that wait beyond --max-queued-requests, for their keys' shares."""
        limit = self.limits.max_queued_requests
        return 0 if limit is None else max(0, min(self._granted, self.waiting - limit))

    @property
    def queued(self) -> int:
        return self.waiting - self.standby

    @property
    def _most_rows(self) -> float:
        return self.limits.max_batch_size or inf

    def submit(self, job: Job[Payload], now: float) -> None:
        """Queue a request whole, or raise Overloaded. Call `plan` soon after, in either case."""
        job.queue, self._granted = self.queue, self.standby
        self._queue_next_part(job, now)
        self._count_waiting(job, 1)
        limit = self.limits.max_queued_requests
        if limit is not None and self.waiting > limit:
            self._assign(now, waive=True)
            if self.waiting > limit and not job.started:
                if not self._is_owed(job.key, limit):
                    self.cancel(job, now)
                    raise Overloaded(f"Model is overloaded: --max-queued-requests is {limit}")
                self._granted += 1

    def cancel(self, job: Job[Payload], now: float) -> None:
        """End it wherever it is. Its rows in a running batch will be ignored."""
        unfinished = [part for part in job.parts if not part.ended]
        if unfinished and not job.started:
            self._count_waiting(job, -1)
        if job in self._between_parts:
            self._between_parts.remove(job)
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
        self._queue_next_parts(now)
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

    def _count_waiting(self, job: Job[Payload], change: int) -> None:
        self.waiting += change
        self._waiting[job.key] += change
        if not self._waiting[job.key]:
            del self._waiting[job.key]

    def _is_owed(self, key: Key, limit: int) -> bool:
        """Whether the request that has just joined the queue may stand by."""
        started = {part.job for batch in self.running.values() for part in batch.parts}
        held = self._waiting + Counter(job.key for job in started)
        held[key] -= 1
        return may_stand_by(held, key, 1, limit + len(started))

    def _queue_next_parts(self, now: float) -> None:
        for job in list(self._between_parts):
            if job.parts[-1].timeline.stage is not Stage.RESTART:
                self._between_parts.remove(job)
                self._queue_next_part(job, now)

    def _queue_next_part(self, job: Job[Payload], now: float) -> None:
        last = job.parts[-1] if job.parts else None
        part = next(self._cut(job, last.rows.stop if last else 0, len(job.row_tokens), now))
        if last:
            part.earlier, _ = last.progress(now)
        job.parts.append(part)
        if not self.queue:
            self.queue.hold(Stage.QUEUE_STEP if any(self.up) else Stage.QUEUE_RESTART, now)
        self.queue.push(part)

    def _take_from_queue(self, part: Part[Payload], now: float) -> None:
        self.queue.take(part, now)
        if part.rows.stop < len(part.job.row_tokens):
            self._between_parts.append(part.job)

    def _fit_head(self, now: float) -> None:
        """The part that goes next may have been cut for a larger budget, or before a reload."""
        part = self._retries[0] if self._retries else self.queue.head
        if part.size == 1 or (part.tokens <= self.budget.tokens and part.size <= self._most_rows):
            return
        if not self._retries:
            self._take_from_queue(part, now)
            part.timeline.enter(Stage.RESTART, now)
        pieces = list(self._cut(part.job, part.rows.start, part.rows.stop, part.submitted))
        for piece in pieces:
            piece.rank, piece.timeline = part.rank, deepcopy(part.timeline)
            piece.crashes, piece.suspect, piece.earlier = part.crashes, part.suspect, part.earlier
        place = part.job.parts.index(part)
        part.job.parts[place : place + 1] = self._retries[:1] = pieces

    def _cut(self, job: Job[Payload], start: int, stop: int, now: float) -> Iterator[Part[Payload]]:
        tokens, most_rows = 0, self._most_rows
        for row in range(start, stop):
            full = row - start == most_rows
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
            if not up or worker in self.running:
                continue
            self._queue_next_parts(now)
            if not (self._retries or self.queue):
                return
            self._fit_head(now)
            batch = self._gather(now)
            if batch.reason is Reason.DELAY_OVER:
                oldest = min(part.job.parts[0].submitted for part in batch.parts)
                due = oldest + self.limits.max_queue_delay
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
                self._take_from_queue(part, now)
            part.timeline.enter(Stage.COMPUTE, now)
            if not part.job.started:
                self._count_waiting(part.job, -1)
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
