"""A reply that is a list of parts, each of which opens, grows and closes before the next."""

import secrets
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pydantic_core import from_json

from shardline_router.api.chat_options import FieldNames
from shardline_router.api.context import Context
from shardline_router.api.exchange import Reply, cached_tokens
from shardline_router.api.turn_body import TurnBody
from shardline_router.chat.conversation import CallDelta, Conversation, Event, Json, TextDelta
from shardline_router.events import Token
from shardline_router.http.wire import event

Kind = Literal["text", "reasoning", "call"]


@dataclass
class Part:
    kind: Kind
    index: int
    name: str = ""  # of the tool that is called
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = True
    key: str = field(default_factory=lambda: secrets.token_hex(12))  # for its ids

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> object:
        """A call's. If it was cut short, those that are whole."""
        return from_json(self.text.strip() or "{}", allow_partial=True)


class TurnReply(Reply):
    """Streamed or not, a reply goes through the same hooks, so the two cannot differ."""

    samples = 1

    def __init__(
        self,
        body: TurnBody,
        context: Context,
        chat: Conversation,
        names: FieldNames,
        max_tokens: int | None,
    ) -> None:
        prepared = body.options.prepare(context, chat, names)
        # Agents ask for tens of thousands of tokens of any model, so the limit is only a ceiling.
        (candidate,) = prepared.request.candidates
        limit = min(candidate.max_new_tokens, max_tokens or candidate.max_new_tokens)
        candidates = (replace(candidate, max_new_tokens=limit),)
        self.request = replace(prepared.request, candidates=candidates)
        self.streamed = body.stream
        self.prompt_characters = len(prepared.prompt)
        self.reader = prepared.reader()
        self.parts: list[Part] = []
        self.output_tokens = 0
        self.cached_tokens = 0
        self._includes_reasoning = body.options.include_reasoning
        self._unsent: list[bytes] = []

    @abstractmethod
    def open_part(self, part: Part) -> None: ...

    @abstractmethod
    def extend_part(self, part: Part, text: str) -> None: ...

    @abstractmethod
    def close_part(self, part: Part) -> None: ...

    @abstractmethod
    def finish(self, last: Token) -> None:
        """Called once the last part is closed."""

    @abstractmethod
    def result(self) -> Json:
        """The reply so far, as one object."""

    def send(self, kind: str, **fields: object) -> None:
        if self.streamed:
            self._unsent.append(b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields})))

    def flush(self) -> bytes:
        data, self._unsent = b"".join(self._unsent), []
        return data

    def event(self, token: Token) -> bytes:
        self._take(token)
        # The last events wait until the request's place is free, as a client may act on them.
        return b"" if token.finish_reason else self.flush()

    def last_events(self) -> bytes:
        return self.flush()

    def whole(self, outputs: Sequence[list[Token]]) -> object:
        for token in outputs[0]:
            self._take(token)
        return self.result()

    def read(self, token: Token) -> list[Event]:
        self.output_tokens += 1
        self.cached_tokens += cached_tokens(token)
        return self.reader.read([token])

    def _take(self, token: Token) -> None:
        for delta in self.read(token):
            if isinstance(delta, CallDelta):
                if delta.name is not None:
                    self._begin(Part("call", len(self.parts), delta.name))
                self._add(delta.arguments)
            elif delta.text and (self._includes_reasoning or isinstance(delta, TextDelta)):
                kind: Kind = "text" if isinstance(delta, TextDelta) else "reasoning"
                if not self.parts or self.parts[-1].kind != kind:
                    self._begin(Part(kind, len(self.parts)))
                self._add(delta.text)
        if token.finish_reason:
            self._end(token)

    def _begin(self, part: Part) -> None:
        if self.parts:
            self.close_part(self.parts[-1])
        self.parts.append(part)
        self.open_part(part)

    def _add(self, text: str) -> None:
        if text:
            self.parts[-1].pieces.append(text)
            self.extend_part(self.parts[-1], text)

    def _end(self, last: Token) -> None:
        if not self.parts:  # clients read the first part without looking
            self._begin(Part("text", 0))
        part = self.parts[-1]
        is_call = part.kind == "call"
        part.is_whole = self.reader.made_whole_calls if is_call else last.finish_reason != "length"
        self.close_part(part)
        self.finish(last)
