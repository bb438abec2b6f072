"""What waits for a place, whose turn it is, and for how long each reason has held it."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import merge
from itertools import count
from math import inf
from operator import attrgetter, itemgetter
from typing import Any, Generic, TypeVar

from shardline_router.scheduling.accounts import Key, weight_of
from shardline_router.scheduling.timeline import Stage, Timeline

# A level of priority is worth this much waiting, so everything reaches the head in the end.
SECONDS_PER_PRIORITY = 5.0
# These hold every key alike. Under any other reason, a key that is not next waits for its share.
_HOLD_ALL = frozenset(
    (
        Stage.QUEUE_STEP,
        Stage.QUEUE_DELAY,
        Stage.QUEUE_CONCAT_POLICY,
        Stage.QUEUE_RESTART,
        Stage.QUEUE_PAUSED,
    )
)

by_rank = attrgetter("rank")


class Waiter:
    """The part of a request that waits and runs as one: a sequence, or some rows."""

    __slots__ = (
        "cost",
        "crashes",
        "key",
        "lane",
        "owner",
        "priority",
        "rank",
        "submitted",
        "suspect",
        "timeline",
    )

    lane: "Lane[Any]"  # once it has been queued

    def __init__(self, owner: object, priority: int, now: float, key: Key, cost: int) -> None:
        self.owner = owner  # the request
        self.priority = priority
        self.submitted = now
        self.key = key
        self.cost = cost  # the tokens that its key is charged when it starts
        self.timeline = Timeline(Stage.QUEUE_STEP, now)
        self.rank = (0, 0.0, 0)  # lower is more urgent; the queue assigns it
        self.crashes = 0  # that it has been in since it last got further
        self.suspect = False  # it may be their cause, and so runs alone

    @property
    def ended(self) -> bool:
        return self.timeline.stage is Stage.DELIVERY

    @property
    def generated(self) -> int:
        """The tokens that its key is charged as it runs."""
        return 0

    def note_crash(self) -> None:
        self.crashes += 1
        self.suspect = self.crashes >= 2


AnyWaiter = TypeVar("AnyWaiter", bound=Waiter)


class Lane(Generic[AnyWaiter]):
    """One key's waiters, most urgent first, and how much it has been served."""

    def __init__(self, queue: "WaitQueue[AnyWaiter]", key: Key, level: float, now: float) -> None:
        self.key = key
        self.waiters: list[AnyWaiter] = []
        self.running: set[AnyWaiter] = set()  # those whose tokens are still to be charged
        self.reasons = Timeline(Stage.QUEUE_STEP, now)
        self.level = level  # its tokens over its weight, as of the last `catch_up`
        self.uncounted = 0  # with what `running` have generated, the tokens since then
        self._queue = queue

    def catch_up(self) -> float:
        generated = sum([each.generated for each in self.running])
        self.level += (self.uncounted + generated) / weight_of(self.key)
        self.uncounted = -generated
        return self.level

    def turn(self) -> tuple[int, float, int]:
        """The lowest goes next. At one level, that is the key that asks for less."""
        return self.waiters[0].rank[0], self.level, len(self.waiters) + len(self.running)

    def turns(self) -> Iterator[tuple[tuple[int, float, int], AnyWaiter]]:
        """Those of all its waiters, if no more tokens were generated."""
        (_, level, held), weight = self.turn(), weight_of(self.key)
        for waiter in self.waiters:
            yield (waiter.rank[0], level, held), waiter
            level += waiter.cost / weight

    def release(self, waiter: AnyWaiter) -> None:
        """It has ended."""
        if waiter in self.running:
            self.running.remove(waiter)
            self.uncounted += waiter.generated
            self._queue.retire(self)


class WaitQueue(Generic[AnyWaiter]):
    """Next is the key that has had the fewest tokens for its weight, and of its waiters the most
    urgent; among equals, first come first.

    A key that begins to wait is lifted to the level of those that do, so idleness saves up nothing.
    An empty queue clears all debts. Levels are worked out only when two keys meet, from counts that
    sequences keep anyway, so a token costs nothing here.

    One timeline for each key follows what holds back its waiters. A waiter's part is the difference
    between two readings of it, so a change of reason costs the same however many wait.
    """

    def __init__(self) -> None:
        self.lanes: dict[Key, Lane[AnyWaiter]] = {}  # of the keys that wait or run
        self.era = 0  # whatever was queued in an earlier one goes first
        self._waiting: list[Lane[AnyWaiter]] = []
        self._debts: dict[Key, float] = {}  # the levels of keys that have left ahead of the others
        self._last_turn = inf  # the level of the key that last started one, if another waited
        self._last_due = -inf  # the latest of those that have started
        self._arrivals = count()
        self._reason = Stage.QUEUE_STEP
        self._readings: dict[AnyWaiter, dict[Stage, float]] = {}

    def __len__(self) -> int:
        return len(self._readings)

    def __iter__(self) -> Iterator[AnyWaiter]:
        """In the order in which they would start."""
        if len(self._waiting) == 1:
            return iter(self._waiting[0].waiters)
        self._catch_up()
        turns = merge(*(lane.turns() for lane in self._waiting), key=itemgetter(0))
        return map(itemgetter(1), turns)

    @property
    def head(self) -> AnyWaiter:
        if len(self._waiting) == 1:
            return self._waiting[0].waiters[0]
        self._catch_up()
        return min(self._waiting, key=Lane.turn).waiters[0]

    @property
    def reason(self) -> Stage | None:
        """What holds back its head."""
        return self._reason if self._readings else None

    def held_by(self, reason: Stage) -> int:
        return sum(len(lane.waiters) for lane in self._waiting if lane.reasons.stage is reason)

    def hold(self, reason: Stage, now: float) -> None:
        self._reason = reason
        if len(self._waiting) > 1 and reason not in _HOLD_ALL:
            first = min(self._waiting, key=Lane.turn)
            for lane in self._waiting:
                lane.reasons.enter(reason if lane is first else Stage.QUEUE_SHARE, now)
        else:
            for lane in self._waiting:
                lane.reasons.enter(reason, now)

    def push(self, waiter: AnyWaiter) -> None:
        key, now = waiter.key, waiter.submitted
        waiter.rank = (self.era, now + waiter.priority * SECONDS_PER_PRIORITY, next(self._arrivals))
        if not (lane := self.lanes.get(key)):
            lane = self.lanes[key] = Lane(self, key, self._debts.pop(key, -inf), now)
        waiter.lane = lane
        insort(lane.waiters, waiter, key=by_rank)
        if len(lane.waiters) == 1:
            self._lift(lane)
            self._waiting.append(lane)
            self.hold(self._reason, now)
        self._readings[waiter] = lane.reasons.seconds(now)

    def take(self, waiter: AnyWaiter, now: float, *, generates: bool = False) -> None:
        """It starts. If it `generates`, its lane must be told to `release` it."""
        lane = waiter.lane
        self._last_turn = lane.catch_up() if len(self._waiting) > 1 else inf
        lane.uncounted += waiter.cost
        if generates:
            lane.running.add(waiter)
        self.remove(waiter, now)
        # Ranks go on to order prefills and preemptions, where no priority may pass another key.
        self._last_due = max(self._last_due, waiter.rank[1])
        if len(self.lanes) > 1:
            waiter.rank = (waiter.rank[0], self._last_due, next(self._arrivals))

    def remove(self, waiter: AnyWaiter, now: float) -> None:
        lane = waiter.lane
        del lane.waiters[bisect_left(lane.waiters, waiter.rank, key=by_rank)]
        waiter.timeline.skip(now, self.spent(waiter, now))
        del self._readings[waiter]
        if not lane.waiters:
            self._waiting.remove(lane)
            self.hold(self._reason, now)
            self.retire(lane)

    def spent(self, waiter: AnyWaiter, now: float) -> dict[Stage, float]:
        """How long each reason has held a waiter so far."""
        before, totals = self._readings[waiter], waiter.lane.reasons.seconds(now)
        return {stage: total - before.get(stage, 0.0) for stage, total in totals.items()}

    def retire(self, lane: Lane[AnyWaiter]) -> None:
        """Keep only the debt of a lane that has become idle."""
        if not (lane.waiters or lane.running):
            del self.lanes[lane.key]
            if self._waiting:
                self._debts[lane.key] = lane.catch_up()

    def _catch_up(self) -> None:
        for lane in self._waiting:
            lane.catch_up()

    def _lift(self, lane: Lane[AnyWaiter]) -> None:
        if self._waiting:
            floor = min(self._last_turn, *(each.catch_up() for each in self._waiting))
            lane.level = max(lane.catch_up(), floor)
            self._debts = {key: level for key, level in self._debts.items() if level > floor}
            return
        for each in self.lanes.values():
            each.level = -inf
        lane.level, self._last_turn = 0.0, inf
        self._debts.clear()
