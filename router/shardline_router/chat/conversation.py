"""What a dialect translates a chat into, and the events that it translates back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

Json = dict[str, Any]


class OutputFormat(Protocol):
    def rule(self, param: str) -> str | None:
        """The body of a grammar rule for the whole output. None if the output is free."""


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Json]  # as chat templates take them: text content, arguments as objects
    tools: Sequence[Json] = ()  # that the reply may call: name, description, parameters, `strict`
    requires_call: bool = False
    parallel_calls: bool = True
    tool_prompt: str | None = None  # the caller's own words to introduce the tools
    format: OutputFormat | None = None  # of a reply that makes no call
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)


class TextDelta(NamedTuple):
    text: str


class CallDelta(NamedTuple):
    number: int  # of the call in its reply, from 0
    name: str | None  # only in a call's first delta
    arguments: str  # a call's deltas join to a JSON object


Event = TextDelta | CallDelta
