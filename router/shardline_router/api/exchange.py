"""Carries one generation from a validated body to its last byte, for any dialect."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from starlette.responses import Response
from starlette.types import ASGIApp

from shardline_router.api.context import Context
from shardline_router.api.disconnect import CancelOnDisconnect
from shardline_router.api.endpoint import Call, as_request_error
from shardline_router.config import ApiConfig
from shardline_router.engine.client import TokenStream
from shardline_router.errors import InvalidRequest, RequestError
from shardline_router.events import Token
from shardline_router.http.body import Fields, validate
from shardline_router.http.sse import EventStream
from shardline_router.http.wire import Dialect, dump, json_response
from shardline_router.request import Request
from shardline_router.telemetry.request_trace import RequestTrace, Timing

_INLINE_TOKENS = 256


class GenerationBody(Fields):
    def sequences(self, api: ApiConfig) -> int:
        """How many places the request needs. Raises InvalidRequest for more than it may have."""
        raise NotImplementedError

    @property
    def has_grammar(self) -> bool:
        raise NotImplementedError

    @property
    def is_heavy(self) -> bool:
        """Whether translating it may take long, however small it is."""
        return self.has_grammar


BodyT = TypeVar("BodyT", bound=GenerationBody)


class Reply(ABC):
    """A translated request, and the way back: its tokens in the dialect's words."""

    request: Request
    streamed: bool
    prompt_characters: int
    samples: int  # the candidates of one prompt, which are next to each other

    @property
    def prompt_tokens(self) -> int:
        return sum(len(first.prompt_ids) for first in self.request.candidates[:: self.samples])

    def is_long(self, tokens: int) -> bool:
        """Whether writing out this many tokens at once would hold up the event loop."""
        return tokens > _INLINE_TOKENS or self.request.score_prompt

    def name_weights(self, fingerprint: str) -> None:  # noqa: B027
        """Told which weights answer, before anything is written."""

    def first_events(self) -> bytes:
        """What a stream sends as soon as it is admitted."""
        return b""

    def events(self, tokens: list[Token]) -> bytes:
        return b"".join(map(self.event, tokens))

    @abstractmethod
    def event(self, token: Token) -> bytes:
        """What a stream sends for one token. This runs on the event loop, so it is cheap."""

    def last_events(self) -> bytes:
        """What a stream sends after its last token."""
        return b""

    def error_events(self, dialect: Dialect, error: RequestError) -> bytes:
        """How a stream ends if it fails."""
        return dialect.error_event(error)

    @abstractmethod
    def whole(self, outputs: Sequence[list[Token]]) -> object:
        """The unstreamed reply, from the tokens of each candidate."""


def cached_tokens(token: Token) -> int:
    """How much of the prompt came from the cache. Only a sequence's first token says."""
    return token.prompt.cached_tokens if token.prompt else 0


def mean_logprob(tokens: Sequence[Token]) -> float:
    """What `best_of` ranks its candidates by."""
    return sum(token.logprob for token in tokens) / len(tokens)


def generating(
    dialect: Dialect, shape: type[BodyT], translate: Callable[[BodyT, Context], Reply]
) -> Callable[[Call], Awaitable[ASGIApp]]:
    """The handler of a route that generates. `translate` runs off the event loop."""

    async def handle(call: Call) -> ASGIApp:
        context = call.context
        try:
            body = await call.registry.workers.in_proportion(
                call.size, lambda: validate(shape, call.data)
            )
            sequences = body.sequences(context.api)
        except InvalidRequest:
            with context.engine.reserve(1, call.trace):  # counts it as one that failed validation
                raise
        translated = partial(call.translate, partial(translate, body), body.is_heavy, context)
        exchange = Exchange(context, call.trace, dialect, sequences, translated)
        return CancelOnDisconnect(dialect, call, exchange.answer)

    return handle


@dataclass
class Exchange:
    """Holds a request's places from its validation to its last token."""

    context: Context
    trace: RequestTrace
    dialect: Dialect
    sequences: int
    translate: Callable[[], Awaitable[Reply]]

    async def answer(self, stream: EventStream) -> Response | bytes:
        """Return the whole response, or the last bytes of a stream."""
        try:
            with self.context.engine.reserve(self.sequences, self.trace) as generation:
                reply = await self.translate()
                generation.is_streamed = reply.streamed
                generation.submit(reply.request)
                if reply.streamed:
                    # In a task of its own, or each write would resume every caller of this.
                    await asyncio.create_task(self._relay(generation, reply, stream))
                    return reply.last_events() + self.dialect.end_of_stream
                outputs: list[list[Token]] = [[] for _ in reply.request.candidates]
                async for tokens in generation:
                    for token in tokens:
                        outputs[token.index].append(token)
                reply.name_weights(generation.fingerprint)
                return await self._respond(reply, outputs, generation.timing)
        except Exception as failure:
            if not stream.is_open:
                raise
            return reply.error_events(self.dialect, as_request_error(failure))

    async def _relay(self, generation: TokenStream, reply: Reply, stream: EventStream) -> None:
        await generation.admitted()  # so that a queue timeout is a status, not an event
        reply.name_weights(generation.fingerprint)
        await stream.open(self._compute_headers(reply))
        if first := reply.first_events():
            await stream.write(first)
        async for tokens in generation:
            if reply.is_long(len(tokens)):
                data = await self.context.off_loop(partial(reply.events, tokens))
            else:
                data = reply.events(tokens)
            await stream.write(data)

    async def _respond(self, reply: Reply, outputs: list[list[Token]], timing: Timing) -> Response:
        generated = sum(map(len, outputs))
        if reply.is_long(generated):
            content = await self.context.off_loop(lambda: dump(reply.whole(outputs)))
        else:
            content = dump(reply.whole(outputs))
        total = timing.validation + timing.queue + timing.inference
        figures = {
            "x-compute-time": round(total, 6),
            "x-total-time": int(1000 * total),
            "x-validation-time": int(1000 * timing.validation),
            "x-queue-time": int(1000 * timing.queue),
            "x-inference-time": int(1000 * timing.inference),
            "x-time-per-token": int(1000 * timing.inference / generated),
            "x-prompt-tokens": reply.prompt_tokens,
            "x-generated-tokens": generated,
            "x-cached-tokens": sum(
                cached_tokens(tokens[0]) for tokens in outputs[:: reply.samples]
            ),
        }
        headers = self._compute_headers(reply) | {name: str(n) for name, n in figures.items()}
        return json_response(content, headers=headers)

    def _compute_headers(self, reply: Reply) -> dict[str, str]:
        facts = self.context.engine.facts
        device = facts.get("device_name") or facts.get("model_device_type", "unknown")
        kind = self.context.api.compute_type or f"{facts.get('num_shard', 1)}-{device}"
        return {
            "x-compute-type": "-".join(kind.encode("ascii", "ignore").decode().split()),
            "x-compute-characters": str(reply.prompt_characters),
        }
