"""Collects the rules of a grammar in llguidance's Lark.

Its lexer is greedy and never backs up: text that two rules can both begin with has to be cut into
the same lexemes in both.
"""

import json
import re
from collections.abc import Iterable

from shardline_router.chat.forms import ID, ID_PATTERN, TAG
from shardline_router.errors import InvalidRequest

MOST_CHARACTERS = 200_000
ANY = "/(?s:.*)/"
SPACE = r"/\s{1,4}/"  # bounded, since a model that may write whitespace without end sometimes does
# Cut as llguidance cuts JSON, so that a call and an answer in JSON can begin alike.
_LEXEME = re.compile(rf'{TAG.pattern}|"[\w.:-]*"|[:,] |\w+|.', re.DOTALL)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def cut(text: str) -> list[str]:
    return _LEXEME.findall(text)


def literal(text: str) -> str:
    return " ".join(f"/{ID_PATTERN}/" if lexeme == ID else quoted(lexeme) for lexeme in cut(text))


def either(options: Iterable[str]) -> str:
    return "(" + " | ".join(option or '""' for option in dict.fromkeys(options)) + ")"


def without(text: str, pattern: str = ANY) -> str:
    """A terminal for what matches `pattern` and does not hold `text`."""
    return f"(({pattern}) & ~({ANY} {quoted(text)} {ANY}))"


class Rules:
    """Equal bodies share one rule, which keeps the grammar of many tools small."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self._characters = 0

    def name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, head: str, body: str) -> None:
        """Stops at the limit, since a small schema can spell a huge grammar."""
        self._lines.append(f"{head}: {body}")
        self._characters += len(self._lines[-1])
        if self._characters > MOST_CHARACTERS:
            rule = f"is limited to {MOST_CHARACTERS} (characters of grammar)"
            raise InvalidRequest(f"`tools` {rule}", "tools")

    def rule(self, body: str, option: str = "") -> str:
        if (body, option) not in self._names:
            self._names[body, option] = name = self.name()
            self.define(name + option, body)
        return self._names[body, option]

    def lazy(self, body: str) -> str:
        """One lexeme, which ends at its first match and then wins over every other."""
        return self.rule(body, "[lazy]")

    def lexeme(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            self._names[body, "terminal"] = name = self.name().upper()
            self.define(name, body)
        return self._names[body, "terminal"]

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
