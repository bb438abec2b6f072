"""How a model writes a reply, as data. The grammar and the parser are both driven by it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

ID = "\0"  # in a form's text, stands for a call's id or number
ID_PATTERN = "[A-Za-z0-9_]{1,32}"
TAG = re.compile(r"<[^<>\s\0]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class Reasoning:
    """What surrounds the thinking, with the whitespace that the template puts there."""

    before: str = "<think>\n"
    after: str = "\n</think>\n\n"

    @property
    def open(self) -> str:
        return self.before.strip()

    @property
    def close(self) -> str:
        return self.after.strip()


@dataclass(frozen=True)
class Pairs:
    """Arguments that are no JSON object: before_key key after_key value after_value, separated."""

    before_key: str
    after_key: str
    after_value: str
    separator: str
    quote: str | None  # around a string, which is not escaped. None if strings are escaped

    @property
    def value_tag(self) -> str:
        """It ends a string that has no quotes, with or without the line end before it."""
        return self.after_value.strip("\n") or self.after_value

    @property
    def has_tag_quotes(self) -> bool:
        """Then strings are quoted so at any depth, and keys are bare."""
        return len(self.quote or "") > 1


@dataclass(frozen=True)
class Calls:
    """A turn's calls are: start name middle arguments (separator name middle arguments)... end.

    Each part has alternatives, of which the first is the one that the template writes.
    """

    starts: tuple[str, ...]
    middles: tuple[str, ...]
    separators: tuple[str, ...]  # none if a turn holds one call at most
    ends: tuple[str, ...]
    pairs: Pairs | None = None  # None if the arguments are a JSON object
    text_follows: bool = False  # a turn's text comes after its calls

    @property
    def syntax(self) -> str:
        if self.pairs is None:
            return "json"
        return "python" if self.middles[0].endswith("(") else "tagged"

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """From names, and arguments that are written already."""
        separator = self.separators[0] if self.separators else f"{self.ends[0]}\n{self.starts[0]}"
        written = separator.join(name + self.middles[0] + arguments for name, arguments in calls)
        return (self.starts[0] + written + self.ends[0]).replace(ID, "0")

    def example(self) -> str:
        arguments = json.dumps({"KEY": "VALUE"})
        if pairs := self.pairs:
            quote = '"' if pairs.quote is None else pairs.quote
            value = f"{quote}VALUE{quote}"
            arguments = f"{pairs.before_key}KEY{pairs.after_key}{value}{pairs.after_value}"
        return self.write([("NAME", arguments)])


def marker(start: str) -> str:
    """The tag that commits a reply to a call. Without one, only a tool's whole head does."""
    return found[0] if (found := TAG.match(start)) else ""


def split_header(header: str) -> tuple[str, str]:
    """What names the channel, and the tag that ends the header, if it has one."""
    tags = TAG.findall(header)
    end = tags[-1] if len(tags) > 1 and header.endswith(tags[-1]) else ""
    return header.removesuffix(end), end


def _prompted() -> Calls:
    """Plain JSON, also as models dress it: indented, or in a code fence."""
    indents = ["", "\n  ", "\n    "]
    objects = [f'{{{indent}"name": "' for indent in indents] + ['{"name":"']
    fences = ["", "```json\n", "```\n"]
    middles = [f'",{indent or " "}"arguments": ' for indent in indents] + ['","arguments":']
    closes = ["}", "\n}"]
    gaps = ["\n", "\n\n", "\n```\n```json\n", "\n```\n\n```json\n"]
    return Calls(
        starts=tuple(fence + start for fence in fences for start in objects),
        middles=tuple(middles),
        separators=tuple(
            close + gap + start for close in closes for gap in gaps for start in objects
        ),
        ends=tuple(close + fence for fence in ("", "\n```") for close in closes),
    )


PROMPTED = _prompted()
_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
# For templates that tell the model of a marker in words, but cannot write a call themselves.
CONVENTIONS = (
    Calls(
        (f"<tool_call>\n{_NAME}", f"<tool_call>{_NAME}"),
        (_ARGUMENTS,),
        (f"}}\n</tool_call>\n<tool_call>\n{_NAME}", f"}}</tool_call>\n<tool_call>{_NAME}"),
        ("}\n</tool_call>", "}</tool_call>"),
    ),
    Calls((f"<|tool_call|>[{_NAME}",), (_ARGUMENTS,), (f"}}, {_NAME}",), ("}]",)),
)


@dataclass(frozen=True)
class Form:
    calls: Calls = PROMPTED
    source: Literal["response_template", "chat_template", "prompt"] = "prompt"  # of `calls`
    reasoning: Reasoning | None = None
    # With channels every part of a reply has a header, and is closed as the thinking is.
    text_header: str = ""
    preamble_header: str = ""  # of text that comes before a call
    content_types: tuple[str, ...] = ()  # that a header may name before its last tag

    def spellings(self, header: str) -> list[str]:
        stem, end = split_header(header)
        return [header, *(stem + kind + end for kind in self.content_types)]

    def tags(self) -> set[str]:
        """All that may be tokens of their own."""
        calls = self.calls
        parts = [*calls.starts, *calls.middles, *calls.separators, *calls.ends]
        parts += [self.text_header, self.preamble_header]
        for more in (calls.pairs, self.reasoning):
            parts += [part for part in vars(more).values() if part] if more else []
        return {tag for part in parts for tag in TAG.findall(part)}

    def summary(self) -> dict[str, object]:
        reasoning, calls = self.reasoning, self.calls
        return {
            "reasoning": reasoning and {"open": reasoning.open, "close": reasoning.close},
            "channels": bool(self.text_header),
            "tool_calls": {
                "source": self.source,
                "arguments": calls.syntax,
                "parallel": bool(calls.separators),
                "example": calls.example(),
            },
        }
