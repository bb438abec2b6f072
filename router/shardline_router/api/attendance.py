"""A reply that is worked on only for as long as its client is there."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardline_router.api.endpoint import Call, as_request_error
from shardline_router.api.wire import Dialect
from shardline_router.telemetry.visit import Visit

KEEP_ALIVE_SECONDS = 5.0  # a stream that is silent for a whole period gets a comment

_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class EventStream:
    """A response of server-sent events. One slow task a stream keeps it alive through silence."""

    def __init__(self, send: Send, visit: Visit) -> None:
        self._send = send
        self._visit = visit
        self._is_silent = True
        self._keep_alive: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._keep_alive is not None

    async def open(self, headers: Mapping[str, str]) -> None:
        self._keep_alive = asyncio.create_task(self._fill_silences())
        headers = {**_STREAM_HEADERS, **headers, **self._visit.headers()}
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    def write(self, data: bytes, more: bool = True) -> Awaitable[None]:
        self._is_silent = False
        return self._send({"type": "http.response.body", "body": data, "more_body": more})

    def stop_keep_alive(self) -> None:
        if self._keep_alive:
            self._keep_alive.cancel()

    async def _fill_silences(self) -> None:
        while True:
            self._is_silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_silent:
                await self.write(b":\n\n")


class Attended:
    """An ASGI response. `answer` returns a whole one, or opens the stream and returns its end."""

    def __init__(
        self,
        dialect: Dialect,
        call: Call,
        answer: Callable[[EventStream], Awaitable[Response | bytes]],
    ) -> None:
        self._dialect = dialect
        self._visit = call.visit
        self._ends_with_timing = "server-timing" in call.http.headers.get("prefer", "").lower()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = EventStream(send, self._visit)
        with suppress(TimeoutError):  # the client left
            async with asyncio.timeout(None) as presence:
                watcher = asyncio.create_task(_expire_on_disconnect(receive, presence))
                try:
                    ending = await self._answer(stream)
                except Exception as failure:
                    refuse = self._dialect.error_event if stream.is_open else self._dialect.refusal
                    ending = refuse(as_request_error(failure))
                finally:
                    watcher.cancel()
                    stream.stop_keep_alive()
            # The places are free before the client sees the end, so its next request finds them.
            if isinstance(ending, Response):
                ending.headers.update(self._visit.headers())
                await ending(scope, receive, send)
            else:
                if self._ends_with_timing:  # a stream's headers left before its stages were known
                    timing = self._visit.headers()["server-timing"]
                    ending = f": server-timing: {timing}\n\n".encode() + ending
                await stream.write(ending, more=False)


async def _expire_on_disconnect(receive: Receive, presence: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    presence.reschedule(0)
