"""Wakes the tasks that write to clients. A write costs more than all the rest of a token's way."""

import asyncio
from collections import deque
from collections.abc import Callable

READERS_PER_TURN = 8
WRITES_PER_SECOND = 6000  # beyond this, a stream's tokens are held and written together


class Readers:
    """A few wake in each turn of the event loop, so that steps and probes get a turn in between."""

    def __init__(self, longest_hold: float) -> None:
        self._longest_hold = longest_hold  # seconds
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._held: dict[Callable[[], None], None] = {}
        self._next_round = 0.0

    def wake(self, reader: asyncio.Future[None]) -> None:
        if not self._waiting:
            reader.get_loop().call_soon(self._take_turn)
        self._waiting.append(reader)

    def hold(self, notify: Callable[[], None]) -> None:
        """Call it in the next round, which is at once unless the last had many to call."""
        if not self._held:
            loop = asyncio.get_running_loop()
            loop.call_later(self._next_round - loop.time(), self._release)
        self._held[notify] = None

    def _release(self) -> None:
        held, self._held = self._held, {}
        pause = min(len(held) / WRITES_PER_SECOND, self._longest_hold)
        self._next_round = asyncio.get_running_loop().time() + pause
        for notify in held:
            notify()

    def _take_turn(self) -> None:
        for _ in range(min(len(self._waiting), READERS_PER_TURN)):
            if not (reader := self._waiting.popleft()).done():
                reader.set_result(None)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._take_turn)
