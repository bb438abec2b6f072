"""A reply that is worked on only for as long as its client is there."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shardline_router.api.endpoint import Call, as_request_error
from shardline_router.http.sse import EventStream
from shardline_router.http.wire import Dialect


class CancelOnDisconnect:
    """An ASGI response. `answer` returns a whole one, or opens the stream and returns its end."""

    def __init__(
        self,
        dialect: Dialect,
        call: Call,
        answer: Callable[[EventStream], Awaitable[Response | bytes]],
    ) -> None:
        self._dialect = dialect
        self._trace = call.trace
        self._ends_with_timing = "server-timing" in call.http.headers.get("prefer", "").lower()
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = EventStream(send, self._trace)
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
                ending.headers.update(self._trace.headers())
                await ending(scope, receive, send)
            else:
                if self._ends_with_timing:  # a stream's headers left before its stages were known
                    timing = self._trace.headers()["server-timing"]
                    ending = f": server-timing: {timing}\n\n".encode() + ending
                await stream.write(ending, more=False)


async def _expire_on_disconnect(receive: Receive, presence: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    presence.reschedule(0)
