"""What a dialect translates a chat into, and the events that it translates back."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any, Literal, Protocol

from pydantic_core import from_json

Json = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

INPUT = "input"  # a model sees a custom tool as a function with this one parameter
# Unicode keeps these two for a program's own use, and no client's text has the random part.
_BEGIN, _END = f"\ufdd0image {token_hex(8)}:", ":image\ufdd1"


class OutputFormat(Protocol):
    def rule(self, param: str) -> str | None:
        """The body of a grammar rule for the whole output. None if the output is free."""


@dataclass(frozen=True)
class FunctionTool:
    name: str
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False  # refuse a schema that cannot be enforced in full


@dataclass(frozen=True)
class CustomTool:
    """A tool whose input is text: any, or what a grammar allows."""

    name: str
    description: str = ""
    syntax: Literal["text", "lark", "regex"] = "text"
    definition: str = ""


Tool = FunctionTool | CustomTool


@dataclass(frozen=True)
class Conversation:
    """A message has a `role` (system, user, assistant or tool) and a text, its `content`.

    An assistant's may add `reasoning_content` and `tool_calls`, and a tool's has a `tool_call_id`.
    They may come in any order: the history is fitted to the template.
    """

    messages: Sequence[Json]
    tools: Sequence[Tool] = ()  # that the model is shown
    allowed_tools: frozenset[str] | None = None  # those that the reply may call; None is all
    requires_call: bool = False
    parallel_calls: bool = True
    tool_prompt: str | None = None  # the caller's own words to introduce the tools
    format: OutputFormat | None = None  # of a reply that makes no call
    reasoning_effort: Effort | str | None = None  # None leaves it to the template
    thinking_budget: int | None = None  # tokens, after which the thinking is closed
    # None: only with tools, a format, channels or --reasoning-parser. Otherwise it stays inline.
    separates_reasoning: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def callable_tools(self) -> list[Tool]:
        allowed = self.allowed_tools
        return [tool for tool in self.tools if allowed is None or tool.name in allowed]


def joined(parts: Sequence[str]) -> str:
    """A message's content, from its parts. A line end comes between two texts."""
    pieces: list[str] = []
    for part in filter(None, parts):
        is_by_an_image = part.startswith(_BEGIN) or not pieces or pieces[-1].endswith(_END)
        pieces += [part] if is_by_an_image else ["\n", part]
    return "".join(pieces)


def image_part(url: str) -> str:
    """Stands for an image in a message's text, so that it moves wherever that text is moved."""
    return f"{_BEGIN}{url.replace(_END, '')}{_END}"


def split_images(text: str) -> list[str]:
    """Texts and the URLs of images by turns, with a text first and last."""
    first, *others = text.split(_BEGIN)
    return [first, *(piece for other in others for piece in other.partition(_END)[::2])]


def past_call(id: str, name: str, arguments: str | Json) -> Json:
    """An entry of `tool_calls`. Arguments that are no JSON object, as when cut short, stay text."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            parsed = from_json(arguments or "{}", allow_inf_nan=False)
            arguments = parsed if isinstance(parsed, dict) else arguments
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def past_custom_call(id: str, name: str, input: str) -> Json:
    return past_call(id, name, {INPUT: input})


@dataclass(frozen=True, slots=True)
class TextDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    text: str


@dataclass(frozen=True, slots=True)
class CallDelta:
    number: int  # of the call in its reply, from 0
    name: str | None  # only in a call's first delta
    arguments: str  # a call's deltas join to a JSON object, or to a custom tool's raw input
    is_custom: bool = False


# The kinds may come in any order, but nothing comes between the deltas of one call.
Event = TextDelta | ReasoningDelta | CallDelta
