"""An event loop of the library's own, since the caller may have none, or be inside one."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, TypeVar

from shardline._client import Client
from shardline._errors import Error

T = TypeVar("T")


class ClientThread:
    """Keeps a client open until `close`. It has started when `client` has a result."""

    def __init__(self, opening: AbstractAsyncContextManager[Client]) -> None:
        self.client: Future[Client] = Future()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        self._task = self._loop.create_task(self._hold(opening))
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="shardline", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[Client], Coroutine[Any, Any, T]]) -> Future[T]:
        if self._is_closed:
            raise Error("this LLM is closed")
        return asyncio.run_coroutine_threadsafe(work(self.client.result()), self._loop)

    def close(self) -> None:
        self._is_closed = True
        with suppress(RuntimeError):  # a start that failed has closed the loop
            self._loop.call_soon_threadsafe(self._task.cancel)
        if threading.current_thread() is not self._thread:  # the collector may call from there
            self._thread.join()

    def _run(self) -> None:
        with self._runner, suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _hold(self, opening: AbstractAsyncContextManager[Client]) -> None:
        try:
            async with opening as client:
                self.client.set_result(client)
                await asyncio.Future()
        except Exception as error:
            self.client.set_exception(error)
