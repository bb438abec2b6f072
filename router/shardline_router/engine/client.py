"""All that a dialect knows of the engine.

with engine.reserve(sequences, trace) as stream:
    request = await validate(...)
    stream.submit(request)
    async for tokens in stream:
        ...
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol

from shardline_router.config import Limits
from shardline_router.engine.control import Control
from shardline_router.events import Token
from shardline_router.request import Request
from shardline_router.telemetry.request_trace import RequestTrace, Timing


class TokenStream(Protocol):
    is_streamed: bool  # if set to False, its reader is woken only as sequences begin and end

    def submit(self, request: Request) -> None:
        """Queue the request whole, or raise Overloaded or InvalidRequest."""

    async def admitted(self) -> None:
        """Return once the request has its weights and cannot time out, or raise RequestError."""

    @property
    def fingerprint(self) -> str:
        """Of the weights that answer it, once it is admitted."""

    def __aiter__(self) -> "TokenStream": ...

    async def __anext__(self) -> list[Token]:
        """The tokens made since the last call, at least one. Raises the request's RequestError.

        Cancelling the wait loses no token. The model never waits for this call.
        """

    @property
    def timing(self) -> Timing: ...


class EngineClient(Protocol):
    control: Control

    @property
    def limits(self) -> Limits:
        """The limits in force. Warm-up may lower them, before the first request is accepted."""

    @property
    def unready_reason(self) -> str | None:
        """Why requests cannot be served now: loading, restarting, set aside or draining."""

    @property
    def facts(self) -> Mapping[str, object]:
        """For /info: what the shards have said of themselves, and the prefill budget in force."""

    def reserve(
        self, sequences: int, trace: RequestTrace | None = None
    ) -> AbstractContextManager[TokenStream]:
        """Count a request and hold its places under --max-concurrent-requests.

        Entering raises Overloaded, Unavailable, or InvalidRequest for one that could never fit.
        Leaving cancels what is unfinished, and records the outcome: the RequestError that
        passed through, else success, or `dropped` if it was unfinished. From then on,
        as after a refusal, `trace` has its report.
        """
