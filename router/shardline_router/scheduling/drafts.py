"""Guesses at a sequence's next tokens, taken from its own earlier text."""

MATCH_LENGTHS = (4, 3, 2)
LONGEST_REST = 32  # steps


class Drafter:
    """Finds the latest earlier use of the last few tokens, and proposes what followed it.

    Each complete miss doubles the number of steps that it then sits out.
    """

    def __init__(self) -> None:
        self._text = ""  # one character a token, so that str.rfind does the searching
        self._rest = 0
        self._next_rest = 1

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        if self._rest:
            self.sit_out()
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
        return not self._rest and self._text.find(self._text[-1], 0, -1) >= 0

    def sit_out(self) -> None:
        self._rest = max(self._rest - 1, 0)

    def learn(self, accepted: int) -> None:
        if accepted:
            self._next_rest = 1
        else:
            self._rest = self._next_rest
            self._next_rest = min(2 * self._next_rest, LONGEST_REST)

    def _read(self, tokens: list[int]) -> None:
        self._text += "".join(map(chr, tokens[len(self._text) :]))
