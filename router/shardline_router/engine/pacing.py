"""When tokens are handed to their readers. A write costs more than the rest of a token's way."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from time import thread_time
from typing import Generic, TypeVar

CALLS_PER_TURN = 8
BUSY_SHARE = 0.4  # of the event loop's time, beyond which tokens are held and written together

Holder = TypeVar("Holder")


class Turns:
    """A few calls in each turn of the event loop, so that steps and probes get a turn between."""

    def __init__(self) -> None:
        self._due: deque[Callable[[], None]] = deque()

    def add(self, *calls: Callable[[], None]) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._take)
        self._due += calls

    def _take(self) -> None:
        calls = [self._due.popleft() for _ in range(min(len(self._due), CALLS_PER_TURN))]
        if self._due:
            asyncio.get_running_loop().call_soon(self._take)
        for call in calls:
            call()


class Rounds(Generic[Holder]):
    """A round hands over all held tokens. Rounds draw apart while the event loop is busy."""

    def __init__(self, turns: Turns, hand_over: Callable[[Holder], None], longest: float) -> None:
        self._turns = turns
        self._hand_over = hand_over
        self._longest = longest  # pause, in seconds
        self._pause = 0.0
        self._holders: dict[Holder, None] = {}
        self._began = self._began_cpu = 0.0  # the last round, by the clock and by the thread's

    def include(self, holders: dict[Holder, None]) -> None:
        if holders and not self._holders:
            loop = asyncio.get_running_loop()
            loop.call_later(self._began + self._pause - loop.time(), self._begin)
        self._holders |= holders

    def _begin(self) -> None:
        holders, self._holders = self._holders, {}
        now, cpu = asyncio.get_running_loop().time(), thread_time()
        excess = (cpu - self._began_cpu) - BUSY_SHARE * (now - self._began)
        self._pause = min(max(self._pause + excess / 2, 0), self._longest)
        self._began, self._began_cpu = now, cpu
        # In turns, so that text is written while it is in the L2 cache.
        self._turns.add(*[partial(self._hand_over, holder) for holder in holders])
