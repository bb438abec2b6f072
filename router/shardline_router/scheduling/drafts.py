"""Guesses at a sequence's next tokens, taken from its own earlier text."""

MATCH_LENGTHS = (4, 3, 2)
MOST_SKIPS = 32  # steps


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
