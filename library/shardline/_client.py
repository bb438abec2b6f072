"""Sends a server as many requests as it has places for, and no more."""

import asyncio
import json
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import aiohttp

from shardline._errors import Error, RequestError
from shardline._results import Json

T = TypeVar("T")
Item = TypeVar("Item")

PATIENCE = 60.0  # seconds for which a server that cannot be reached is tried again
_RETRY_SECONDS = 0.1
_LONGEST_EVENT = 2**26  # bytes; the first event of a stream holds the prompt's ids
_WINDOW = 128  # results that may wait for an earlier one, for each place


class Reply(NamedTuple):
    status: int
    request_id: str
    body: Any  # its JSON, or else its text

    @property
    def failure(self) -> str | None:
        if self.status == 200:
            return None
        error = self.body.get("error") if isinstance(self.body, dict) else None
        message = error.get("message") if isinstance(error, dict) else error
        return str(message or f"the server answered {self.status}")


class Client:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, stopped: "asyncio.Future[str] | None"
    ) -> None:
        self.url = url
        self._session = session
        self._stopped = stopped
        self._capacity = 0
        self._places = asyncio.Semaphore(0)
        self._next_in_line = asyncio.Lock()

    async def wait_until_ready(self, capacity: int | None) -> None:
        await self._send("/health", None, _read)
        info = await self._send("/info", None, _read)
        if info.failure or not isinstance(info.body, dict):
            raise Error(f"{self.url}/info: {info.failure or 'this is not a Shardline server'}")
        cards = info.body["models"].values() if "models" in info.body else [info.body]
        limits = *map(_capacity, cards), info.body.get("key_max_concurrent_requests")
        self._capacity = capacity or min(filter(None, limits))
        self._places = asyncio.Semaphore(self._capacity)

    async def post(self, path: str, body: Json) -> Reply:
        async with self._places_for(body):
            return await self._send(path, body, _read)

    async def stream(self, path: str, body: Json, take: Callable[[Json], None]) -> None:
        async def read(response: aiohttp.ClientResponse) -> None:
            if response.status != 200:
                raise RequestError((await _read(response)).failure)
            try:
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        event = json.loads(line.removeprefix(b"data: "))
                        if "error" in event:
                            raise RequestError(event["error"]["message"])
                        take(event)
            except aiohttp.ClientError as error:  # to send it again would repeat its events
                raise Error("the engine stopped in the middle of a stream") from error

        async with self._places_for(body):
            await self._send(path, body | {"stream": True}, read)

    async def in_order(
        self, work: Callable[[Item], Coroutine[Any, Any, T]], items: Iterable[Item]
    ) -> AsyncGenerator[T, None]:
        """Work on as many items at once as there are places. They are read only as needed."""
        running = asyncio.Semaphore(self._capacity)
        tasks: deque[asyncio.Task[T]] = deque()
        try:
            for item in items:
                await running.acquire()
                tasks.append(asyncio.create_task(work(item)))
                tasks[-1].add_done_callback(lambda _: running.release())
                while tasks and (tasks[0].done() or len(tasks) >= _WINDOW * self._capacity):
                    yield await tasks.popleft()
            while tasks:
                yield await tasks.popleft()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    @asynccontextmanager
    async def _places_for(self, body: Json) -> AsyncIterator[None]:
        async with AsyncExitStack() as taken:
            async with self._next_in_line:  # or two requests could each hold half of the places
                for _ in range(min(_sequences(body), self._capacity)):
                    await taken.enter_async_context(self._places)
            yield

    async def _send(
        self, path: str, body: Json | None, read: Callable[[aiohttp.ClientResponse], Awaitable[T]]
    ) -> T:
        """Waits out a server that is loading, restarting, or filled by other clients."""
        method, deadline = "GET" if body is None else "POST", None
        while True:
            delay = _RETRY_SECONDS
            try:
                async with self._session.request(method, self.url + path, json=body) as response:
                    if response.status not in (429, 503, 529):  # the last is Anthropic's
                        return await read(response)
                    wait, deadline = response.headers.get("retry-after", ""), None
                    delay = int(wait) if wait.isdecimal() else delay
            except aiohttp.ClientError as error:
                if self._stopped and self._stopped.done():
                    raise Error(self._stopped.result()) from None
                deadline = deadline or monotonic() + PATIENCE
                if monotonic() > deadline or not (self._stopped or self._capacity):
                    raise Error(f"cannot reach {self.url}: {error}") from None
            await asyncio.sleep(delay)


@asynccontextmanager
async def connect(
    url: str,
    api_key: str | None,
    capacity: int | None = None,  # by default, what the server's limits allow
    stopped: "asyncio.Future[str] | None" = None,  # gives the cause, if the server is our own
) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        headers={"authorization": f"Bearer {api_key}"} if api_key else {},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=PATIENCE),
        read_bufsize=_LONGEST_EVENT,
    ) as session:
        client = Client(session, url, stopped)
        await client.wait_until_ready(capacity)
        yield client


async def _read(response: aiohttp.ClientResponse) -> Reply:
    is_json = response.content_type == "application/json"
    body = await (response.json() if is_json else response.text(errors="replace"))
    return Reply(response.status, response.headers.get("x-request-id", ""), body)


def _capacity(card: Json) -> int:
    """The sequences that a model takes at once without a 429."""
    most: int = card["max_concurrent_requests"]
    if card.get("max_queued_requests") is None:
        return most
    running = (card.get("max_batch_size") or most) * card.get("num_replicas", 1)
    return int(min(most, running + card["max_queued_requests"]))


def _sequences(body: Json) -> int:
    """As the server counts them. A body that it will refuse counts for one."""
    samples = [body.get(name) for name in ("n", "best_of", "n_cmpl")]
    prompt = body.get("prompt")
    is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts = len(body["prompt"]) if is_list else 1
    return prompts * max([1, *(int(n) for n in samples if isinstance(n, int | float))])
