"""Guesses at a sequence's next tokens: from its own earlier text, or by a draft model."""

from collections.abc import Callable

MATCH_LENGTHS = (4, 3, 2)
MOST_SKIPS = 32  # steps
USUAL_ACCEPTANCE, WEIGHT_OF_USUAL = 0.7, 3  # it counts as so many guesses
MEMORY = 0.98  # what a guess still counts for a step later


class Drafter:
    """Finds the latest earlier use of the last few tokens, and proposes what followed it.

    Each complete miss doubles the number of steps that it then skips.
    """

    def __init__(self) -> None:
        self._text = ""  # one character a token, so that str.rfind does the searching
        self._skips = 0
        self._next_skips = 1

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        if self._skips:
            self.skip()
            return []
        self._read(tokens)
        for length in MATCH_LENGTHS:
            found = self._text.rfind(self._text[-length:], 0, -1)
            if found >= 0:
                # A match near the end is a repeating pattern, so the guess wraps around.
                following = tokens[found + length : found + length + limit]
                return (following * limit)[:limit]
        return []

    def may_propose_next(self, tokens: list[int]) -> bool:
        """Once one more token is known. A match would include the last of these."""
        self._read(tokens)
        return not self._skips and self._text.find(self._text[-1], 0, -1) >= 0

    def skip(self) -> None:
        self._skips = max(self._skips - 1, 0)

    def learn(self, accepted: int) -> None:
        if accepted:
            self._next_skips = 1
        else:
            self._skips = self._next_skips
            self._next_skips = min(2 * self._next_skips, MOST_SKIPS)

    def _read(self, tokens: list[int]) -> None:
        self._text += "".join(map(chr, tokens[len(self._text) :]))


class ModelDrafter:
    """Decides only how many tokens the shards' draft model guesses, from how many were right."""

    def __init__(self, best_count: Callable[[float, int], int]) -> None:
        self._best_count = best_count  # for an acceptance and a context
        self._right = self._checked = 0.0
        self._proposed = 0

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        self._proposed = min(self._count(tokens), limit)
        self.skip()
        return [0] * self._proposed

    def may_propose_next(self, tokens: list[int]) -> bool:
        return self._count(tokens) > 0

    def skip(self) -> None:
        """It forgets, so that it tries again after a run of misses."""
        self._right *= MEMORY
        self._checked *= MEMORY

    def learn(self, accepted: int) -> None:
        self._right += accepted
        self._checked += min(accepted + 1, self._proposed)

    def _count(self, tokens: list[int]) -> int:
        right = self._right + USUAL_ACCEPTANCE * WEIGHT_OF_USUAL
        return self._best_count(right / (self._checked + WEIGHT_OF_USUAL), len(tokens))
