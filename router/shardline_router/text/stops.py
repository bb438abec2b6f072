"""Finds strings in text that arrives in pieces."""

from collections.abc import Sequence
from typing import NamedTuple


class Match(NamedTuple):
    found: str
    rest: str  # what followed it


class Finder:
    """Passes text through until one of some strings appears, holding back any start of one.

    The string that ends first wins, then the longest, so how the text is cut does not matter.
    """

    __slots__ = ("_first_letters", "_targets", "held")

    def __init__(self, targets: Sequence[str]) -> None:
        self._targets = targets
        self._first_letters = frozenset(target[0] for target in targets)
        self.held = ""

    def feed(self, text: str) -> tuple[str, Match | None]:
        """Return the text that is now known to come before any match, and the match."""
        if not self.held and self._first_letters.isdisjoint(text):
            return text, None
        window = self.held + text
        spans = [
            (start + len(target), start)
            for target in self._targets
            if (start := window.find(target)) >= 0
        ]
        if spans:
            end, start = min(spans)
            self.held = ""
            return window[:start], Match(window[start:end], window[end:])
        start = self._possible_start(window)
        self.held = window[start:]
        return window[:start], None

    def match_with(self, ending: str) -> tuple[str, Match | None]:
        """The held text before a string that all of `ending` would complete, and the match."""
        window = self.held + ending
        lengths = [len(t) for t in self._targets if window.endswith(t) and t.endswith(ending)]
        if not lengths:
            return "", None
        return window[: -max(lengths)], Match(window[-max(lengths) :], "")

    def _possible_start(self, window: str) -> int:
        for start, letter in enumerate(window):
            if letter in self._first_letters:
                tail = window[start:]
                if any(target.startswith(tail) for target in self._targets):
                    return start
        return len(window)
