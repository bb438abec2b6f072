"""What waits for a place, and for how long each reason has held it."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

from shardline_router.scheduling.timeline import Stage, Timeline

# A level of priority is worth this much waiting, so everything reaches the head in the end.
SECONDS_PER_PRIORITY = 5.0

by_rank = attrgetter("rank")


class Waiter:
    """The part of a request that waits and runs as one: a sequence, or some rows."""

    def __init__(self, owner: object, priority: int, now: float) -> None:
        self.owner = owner  # the request
        self.priority = priority
        self.submitted = now
        self.timeline = Timeline(Stage.QUEUE_STEP, now)
        self.rank = (0.0, 0)  # lower is more urgent; the queue assigns it
        self.crashes = 0  # that it has been in since it last got further
        self.suspect = False  # it may be their cause, and so runs alone

    @property
    def ended(self) -> bool:
        return self.timeline.stage is Stage.DELIVERY

    def note_crash(self) -> None:
        self.crashes += 1
        self.suspect = self.crashes >= 2


AnyWaiter = TypeVar("AnyWaiter", bound=Waiter)


class WaitQueue(Generic[AnyWaiter]):
    """Most urgent first; among equals, first come first.

    One timeline follows what holds back the head. A waiter's share is the difference between
    two readings of it, so a change of reason costs the same however many wait.
    """

    def __init__(self) -> None:
        self._waiters: list[AnyWaiter] = []
        self._arrivals = count()
        self._reasons = Timeline(Stage.QUEUE_STEP, 0.0)
        self._readings: dict[AnyWaiter, dict[Stage, float]] = {}

    def __len__(self) -> int:
        return len(self._waiters)

    def __iter__(self) -> Iterator[AnyWaiter]:
        return iter(self._waiters)

    @property
    def head(self) -> AnyWaiter:
        return self._waiters[0]

    @property
    def reason(self) -> Stage | None:
        return self._reasons.stage if self._waiters else None

    def hold(self, reason: Stage, now: float) -> None:
        self._reasons.enter(reason, now)

    def push(self, waiter: AnyWaiter) -> None:
        due = waiter.submitted + waiter.priority * SECONDS_PER_PRIORITY
        waiter.rank = (due, next(self._arrivals))
        insort(self._waiters, waiter, key=by_rank)
        self._readings[waiter] = self._reasons.seconds(waiter.submitted)

    def remove(self, waiter: AnyWaiter, now: float) -> None:
        del self._waiters[bisect_left(self._waiters, waiter.rank, key=by_rank)]
        waiter.timeline.skip(now, self.spent(waiter, now))
        del self._readings[waiter]

    def spent(self, waiter: AnyWaiter, now: float) -> dict[Stage, float]:
        """How long each reason has held a waiter so far."""
        before, totals = self._readings[waiter], self._reasons.seconds(now)
        return {stage: total - before.get(stage, 0.0) for stage, total in totals.items()}
