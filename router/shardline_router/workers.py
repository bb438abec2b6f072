"""The threads that parse, tokenise and write, so that the event loop does not."""

import asyncio
import ctypes
from bisect import insort
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")

INLINE_BYTES = 8 * 1024  # a body this small is parsed sooner than a thread would wake
LARGE_BYTES = 128 * 1024

# The API key of the request that a task serves. The tasks of a pipeline's steps inherit it.
caller: ContextVar[Hashable] = ContextVar("caller", default=None)
_outcome: ContextVar[asyncio.Future[Any] | None] = ContextVar("outcome", default=None)


class _Abandoned(BaseException):
    """No Exception, so that nothing takes it for a fault of the input, and remembers that."""


def stop_if_abandoned() -> None:
    """Long work calls this between its steps. It raises once nobody waits for the result."""
    if (outcome := _outcome.get()) and outcome.cancelled():
        raise _Abandoned


class Workers:
    """Three sets, so that no kind of work waits behind a slower kind."""

    def __init__(self, threads: int) -> None:
        self._light = _Pool(threads, "validation")
        self._heavy = _Pool(threads, "heavy-validation")
        self._large = _Pool(threads, "large-validation", _give_back_memory)

    async def off_loop(self, work: Callable[[], T], heavy: bool = False, size: int = 0) -> T:
        """`size` is the bytes that it reads. It is `heavy` if it may take long whatever those."""
        pool = self._large if size > LARGE_BYTES else self._heavy if heavy else self._light
        return await pool.run(work, size)

    async def in_proportion(self, size: int, work: Callable[[], T]) -> T:
        """Do work whose cost follows the size of a body, off the event loop unless it is small."""
        return work() if size <= INLINE_BYTES else await self.off_loop(work, size=size)


def _give_back_memory() -> None:
    """A tokenizer takes hundreds of bytes a token, in pieces that malloc would keep for ever."""
    ctypes.CDLL(None).malloc_trim(0)


@dataclass(order=True)
class _Job:
    due: int
    arrival: int
    work: Callable[[], Any] = field(compare=False)
    outcome: asyncio.Future[Any] = field(compare=False)

    def run(self) -> object:
        _outcome.set(self.outcome)
        stop_if_abandoned()
        return self.work()


@dataclass(eq=False)
class _Share:
    """One caller's use of a pool."""

    waiting: list[_Job] = field(default_factory=list)  # by when each is due
    clock: int = 0  # the latest `due` that has started
    running: int = 0
    last_start: int = -1


class _Pool:
    """A free thread goes to the caller that has the fewest, and equals take turns.

    A caller's own work is due at its clock plus its size. So the small passes the large, but moves
    the clock on as it does, and nothing starves.
    """

    def __init__(self, threads: int, name: str, tidy: Callable[[], None] | None = None) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._free = threads
        self._tidy = tidy  # called whenever the pool falls idle
        self._shares: dict[Hashable, _Share] = {}
        self._order = count()

    async def run(self, work: Callable[[], T], size: int) -> T:
        share = self._shares.setdefault(caller.get(), _Share())
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        job = _Job(share.clock + max(size, INLINE_BYTES), next(self._order), work, outcome)
        insort(share.waiting, job)
        self._start_next()
        try:
            return await outcome
        except asyncio.CancelledError:
            share.waiting = [other for other in share.waiting if other is not job]
            raise
        finally:
            del job, outcome  # or a traceback would hold the body in a cycle

    def _start_next(self) -> None:
        self._shares = {key: s for key, s in self._shares.items() if s.waiting or s.running}
        shares = [share for share in self._shares.values() if share.waiting]
        if not (shares and self._free):
            return
        share = min(shares, key=lambda share: (share.running, share.last_start))
        job = share.waiting.pop(0)
        share.clock, share.last_start = max(share.clock, job.due), next(self._order)
        share.running += 1
        self._free -= 1
        running = asyncio.get_running_loop().run_in_executor(self._threads, Context().run, job.run)
        running.add_done_callback(partial(self._finish, share, job.outcome))

    def _finish(
        self, share: _Share, outcome: asyncio.Future[Any], done: asyncio.Future[Any]
    ) -> None:
        share.running -= 1
        self._free += 1
        self._start_next()
        if self._tidy and not self._shares:
            self._threads.submit(self._tidy)
        error = done.exception()
        if outcome.cancelled():
            return
        if error:
            outcome.set_exception(error)
        else:
            outcome.set_result(done.result())
