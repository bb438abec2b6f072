"""Server-sent events."""

import asyncio
from collections.abc import Awaitable, Mapping

from starlette.types import Send

from shardline_router.telemetry.request_trace import RequestTrace

KEEP_ALIVE_SECONDS = 5.0  # a stream that is silent for a whole period gets a comment

_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class EventStream:
    """A response of server-sent events. One slow task a stream keeps it alive through silence."""

    def __init__(self, send: Send, trace: RequestTrace) -> None:
        self._send = send
        self._trace = trace
        self._is_silent = True
        self._keep_alive: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self._keep_alive is not None

    async def open(self, headers: Mapping[str, str]) -> None:
        self._keep_alive = asyncio.create_task(self._fill_silences())
        headers = {**_STREAM_HEADERS, **headers, **self._trace.headers()}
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
