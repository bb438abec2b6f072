"""The tokens that a step or a batch may hold, when memory has run out."""

FIRST_PATIENCE = 200  # steps
LONGEST_PATIENCE = 200_000


class TokenBudget:
    """It falls when memory runs out, and doubles again after a run of steps that did not.

    Finding that it rose too far costs a restart, so the run needed then grows fourfold.
    """

    def __init__(self, limit: int) -> None:
        self.tokens = self.limit = limit
        self._patience = FIRST_PATIENCE
        self._successes = 0  # since it last changed
        self._has_risen = False
        self._proven = limit  # by warm-up, or by a step since memory last ran out

    def fail(self, tokens: int) -> None:
        # One small step that fails by bad luck must not cripple all that follow.
        self.tokens = min(self.tokens, max(tokens // 2, self.tokens // 8, 1))
        if self._has_risen:
            self._patience = min(4 * self._patience, LONGEST_PATIENCE)
        self._successes, self._has_risen, self._proven = 0, False, self.tokens

    def retreat(self) -> None:
        """New shards warm up with the budget, so they must not start from one that is untried."""
        self.tokens = min(self.tokens, self._proven)

    def succeed(self, tokens: int) -> None:
        self._proven = max(self._proven, tokens)
        self._successes += 1
        if self.tokens < self.limit and self._successes >= self._patience:
            self.tokens = min(2 * self.tokens, self.limit)
            self._successes, self._has_risen = 0, True
