"""What the engine streams back to a dialect."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["length", "eos_token", "stop_sequence"]
TopTokens = tuple[tuple[int, float], ...]  # (id, logprob), best first


@dataclass(frozen=True, slots=True)
class PromptReport:
    """Comes with a sequence's first token."""

    cached_tokens: int
    # Under score_prompt, one for each prompt token after the first; `top` also needs top_n.
    logprobs: tuple[float, ...] = ()
    top: tuple[TopTokens, ...] = ()
    ranks: tuple[int, ...] = ()  # 1 for a token that the model would have chosen


@dataclass(slots=True)
class Token:
    """One generated token. A sequence's last one has a finish reason."""

    index: int  # of its candidate in the request
    id: int
    logprob: float  # meaningless unless the request asked for logprobs
    text: str  # what this token decodes to in its place, even if it is special
    delta: str  # what the reply grows by: the deltas join to the whole text
    finish_reason: FinishReason | None = None
    top: TopTokens = ()
    prompt: PromptReport | None = None
    stop: str | None = None  # the stop string that ended the sequence
