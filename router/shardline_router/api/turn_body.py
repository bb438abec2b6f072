"""What the bodies of /v1/responses and /v1/messages share. Each asks for one assistant turn."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import ClassVar, Self

from pydantic import ConfigDict, Field, PrivateAttr, model_validator

from shardline_router.api.chat_options import ChatOptions
from shardline_router.api.context import Context, refuse_if
from shardline_router.api.exchange import GenerationBody
from shardline_router.chat.conversation import Conversation, Json, joined
from shardline_router.config import ApiConfig
from shardline_router.http.body import Fields, validate

Needs = Mapping[str, tuple[str, ...]]

_ENCODED = "shardline:"


class Typed(Fields):
    """An object whose `type` decides which of its fields it needs."""

    needs: ClassVar[Needs] = {}
    type: str

    @model_validator(mode="after")
    def _check_needs(self) -> Self:
        for name in self.needs.get(self.type, ()):
            if name not in self.model_fields_set:
                raise ValueError(f"of type {self.type} needs `{name}`")
        return self


class TurnBody(GenerationBody):
    """A key that the dialect does not define is read as chat completions read it."""

    model_config = ConfigDict(extra="allow")
    unsupported: ClassVar[tuple[str, ...]] = ()

    model: str | None = Field(None, description="With one generator, any name reaches it.")
    temperature: float | None = Field(
        None, ge=0, le=2, description="Higher is more random, and 0 is greedy."
    )
    top_p: float | None = Field(
        None, ge=0, le=1, description="Sample from the likeliest tokens that add up to this."
    )
    stream: bool = Field(False, description="Send the reply as server-sent events, as it is made.")
    _options: ChatOptions = PrivateAttr()

    @model_validator(mode="after")
    def _read_options(self) -> Self:
        others = self.model_extra or {}
        for name in self.unsupported:
            refuse_if(others.get(name), name, "is not supported")
        shared = {"temperature": self.temperature, "top_p": self.top_p}
        self._options = validate(ChatOptions, others | shared | self.chat_fields())
        refuse_if(self._options.n > 1, "n", "must be 1: this route gives one reply")
        return self

    def chat_fields(self) -> Json:
        """Those of the dialect's own fields that chat completions have in another spelling."""
        raise NotImplementedError

    @property
    def options(self) -> ChatOptions:
        return self._options

    def sequences(self, api: ApiConfig) -> int:
        return 1


def count_tokens(context: Context, chat: Conversation) -> int:
    """Of the prompt, even if it is too long to be served: that is what a client asks to learn."""
    return len(context.codec.encode(context.chat_prompt(chat), add_special_tokens=False))


def assistant_turn(texts: Sequence[str], thoughts: Sequence[str], calls: Sequence[Json]) -> Json:
    extras = {"reasoning_content": joined(thoughts), "tool_calls": list(calls)}
    return {"role": "assistant", "content": joined(texts)} | {k: v for k, v in extras.items() if v}


def encode_reasoning(text: str) -> str:
    """For the opaque field in which clients carry reasoning to the next turn. It is no secret."""
    return _ENCODED + b64encode(text.encode()).decode()


def decode_reasoning(opaque: str) -> str:
    """Empty for what another provider wrote, which only that provider can read."""
    if opaque.startswith(_ENCODED):
        with suppress(ValueError):
            return b64decode(opaque.removeprefix(_ENCODED)).decode()
    return ""
