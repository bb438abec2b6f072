"""How long a step takes, and so how much optional work fits in one."""

from dataclasses import dataclass
from math import hypot, sqrt

# Prompt chunks may add to a step the larger of: so many seconds, so many times its other work.
# Beside decoding sequences that bounds the pause in their streams. With none, it bounds how long
# a newcomer or a cancellation waits for the step to end.
PREFILL_BESIDE_DECODES = (0.12, 4)
PREFILL_ALONE = (2.0, 16)


@dataclass(frozen=True)
class StepCost:
    """Measured by the shards at warm-up."""

    step_seconds: float = 0.0
    token_seconds: float = 0.0
    pair_seconds: float = 0.0  # for each query and each key that it attends to
    image_token_seconds: float = 0.0  # to encode an image, for each of its embeddings
    draft: "StepCost | None" = None  # of a draft model

    def of_chunk(self, start: int, length: int) -> float:
        return length * (self.token_seconds + (start + length / 2) * self.pair_seconds)

    def longest_chunk(self, start: int, seconds: float, limit: int) -> int:
        """The most tokens, up to `limit`, that a chunk from `start` can hold in that time."""
        if self.of_chunk(start, limit) <= seconds:
            return limit
        if seconds <= 0:
            return 0
        linear = self.token_seconds + start * self.pair_seconds
        return int(2 * seconds / (linear + sqrt(linear**2 + 2 * self.pair_seconds * seconds)))

    def prefill_allowance(self, decoding: int, context_tokens: int) -> float:
        """Seconds of prompt chunks for a step, given how many decode and their total context."""
        floor, multiple = PREFILL_BESIDE_DECODES if decoding else PREFILL_ALONE
        rest = self.step_seconds + decoding * self.token_seconds
        return max(floor, multiple * (rest + context_tokens * self.pair_seconds))

    def drafts_are_cheap(self, sequences: int) -> bool:
        """True while a step's time goes mostly to reading weights, which extra tokens share."""
        return sequences == 1 or sequences * self.token_seconds <= self.step_seconds

    def of_decodes(self, tokens: int, context: int) -> float:
        """A step with few tokens, which are multiplied while the weights are being read."""
        products = hypot(self.step_seconds + self.token_seconds, tokens * self.token_seconds)
        return products + tokens * context * self.pair_seconds

    def best_draft_count(self, acceptance: float, sequences: int, context: int, most: int) -> int:
        """The guesses that give the most tokens a second, if all sequences were like this one."""
        assert self.draft
        guess = self.draft.of_decodes(sequences, context)
        tokens, seconds = 1.0, self.of_decodes(sequences, context)
        for count in range(1, most + 1):
            more = tokens + acceptance**count
            longer = self.of_decodes(sequences * (1 + count), context) + count * guess
            if more * seconds <= tokens * longer:
                return count - 1
            tokens, seconds = more, longer
        return most
