"""Text that arrives in pieces, for parsers that are generators: they yield to wait for more."""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeVar

from shardline_router.chat.forms import ID, ID_PATTERN
from shardline_router.text.stops import Finder

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


class Ended(Exception):
    """The text is over, and what was being read is not."""


class Source:
    def __init__(self) -> None:
        self.text = ""  # not yet read
        self.has_ended = False

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def more(self) -> Reading[None]:
        if self.has_ended:
            raise Ended
        yield

    def peek(self) -> Reading[str]:
        while not self.text:
            yield from self.more()
        return self.text[0]

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Take a run of characters of one class."""
        while (found := pattern.match(self.text)) and found.end() == len(self.text):
            if self.has_ended:
                break
            yield
        return self.take(found.end() if found else 0)

    def match(self, options: Sequence[str], at: int = 0) -> Reading[tuple[str, int] | None]:
        """The longest option that stands at `at`, and where it ends. Nothing is taken."""
        while not self.has_ended and any(_may_grow(o, self.text[at:]) for o in options):
            yield
        ends = [(end, o) for o in options if (end := _end(o, self.text, at)) is not None]
        return max(ends)[::-1] if ends else None

    def is_cut_short(self, options: Sequence[str]) -> bool:
        """Whether the text ended on the way to one of `options`."""
        return self.has_ended and any(_may_grow(option, self.text) for option in options)

    def choose(self, options: Sequence[str]) -> Reading[str | None]:
        found = yield from self.match(options)
        self.take(found[1] if found else 0)
        return found[0] if found else None

    def before(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Pass on the text before the first marker, which is left to be read."""
        finder = Finder(markers)
        while True:
            clear, found = finder.feed(self.take(len(self.text)))
            sink(clear + finder.held if self.has_ended else clear)
            if found:
                self.text = found.found + found.rest
                return found.found
            yield from self.more()

    def through(self, marker: str, sink: Sink) -> Reading[None]:
        yield from self.before([marker], sink)
        self.take(len(marker))

    def collect(self, marker: str) -> Reading[str]:
        parts: list[str] = []
        yield from self.through(marker, parts.append)
        return "".join(parts)


def _end(option: str, text: str, at: int) -> int | None:
    if ID not in option:
        return at + len(option) if text.startswith(option, at) else None
    found = _patterns(option)[0].match(text, at)
    return found.end() if found else None


def _may_grow(option: str, text: str) -> bool:
    """Whether `text` is only the beginning of `option`."""
    if ID not in option:
        return len(text) < len(option) and option.startswith(text)
    whole, beginning = _patterns(option)
    return beginning.match(text) is not None and (option[-1] == ID or not whole.match(text))


@lru_cache
def _patterns(option: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    atoms = [ID_PATTERN if letter == ID else re.escape(letter) for letter in option]
    return re.compile("".join(atoms)), re.compile("".join(rf"(?:{a}|\Z)" for a in atoms) + r"\Z")
