"""The threads that parse, tokenise and write, so that the event loop does not."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

INLINE_BYTES = 8 * 1024  # a body this small is parsed sooner than a thread would wake
HEAVY_BYTES = 128 * 1024


class Workers:
    """Two sets, so that an ordinary request never waits behind a heavy one."""

    def __init__(self, threads: int) -> None:
        self._light = ThreadPoolExecutor(threads, "validation")
        self._heavy = ThreadPoolExecutor(threads, "heavy-validation")

    async def off_loop(self, work: Callable[[], T], heavy: bool) -> T:
        threads = self._heavy if heavy else self._light
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def in_proportion(self, size: int, work: Callable[[], T]) -> T:
        """Do work whose cost follows the size of a body, off the event loop unless it is small."""
        return work() if size <= INLINE_BYTES else await self.off_loop(work, size > HEAVY_BYTES)
