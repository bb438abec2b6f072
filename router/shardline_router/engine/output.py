"""Turns the ids that one sequence is given into the events of its request."""

from itertools import repeat
from typing import Protocol

from shardline_proto import shard_pb2 as pb
from shardline_router.engine.request_state import RequestState
from shardline_router.events import FinishReason, PromptReport, Token, TopTokens
from shardline_router.request import Candidate, Guide, Request
from shardline_router.scheduling.sequence import Sequence
from shardline_router.transport.messages import top_tokens


class TextStream(Protocol):
    def push(self, token_id: int, reason: FinishReason | None) -> tuple[str, str, str | None]:
        """The token's own text, what the reply grows by, and the stop string that matched."""

    def extend(self, token_ids: list[int]) -> tuple[list[str], list[str]]:
        """The first two of those for each of some tokens, none of which can end the sequence."""


class TextStreams(Protocol):
    def stream(self, request: Request, candidate: Candidate) -> TextStream: ...


class Output:
    """Text is cheaper to make for several tokens at once, so most are held until it is needed."""

    __slots__ = (
        "_added",
        "_held",
        "_index",
        "_logprobs",
        "_prompt_logprobs",
        "_prompt_ranks",
        "_prompt_top",
        "_text",
        "guide",
        "last_token_at",
        "may_hold",
        "sequence",
        "state",
    )

    def __init__(
        self, state: RequestState, index: int, sequence: Sequence, text: TextStream
    ) -> None:
        self.state = state
        self.sequence = sequence
        self.guide: Guide | None = None
        self.last_token_at = 0.0  # 0 until its first
        self.may_hold = False  # until its first token, and if each needs a check or alternatives
        self._index = index
        self._text = text
        self._added = sequence.prompt_length  # of the sequence's tokens; those that are held follow
        self._held = 0
        self._logprobs: list[float] | None = None  # of those, if the request wants them
        self._prompt_logprobs: list[float] = []
        self._prompt_top: list[TopTokens] = []
        self._prompt_ranks: list[int] = []

    def add_scores(self, start: int, details: pb.ChunkDetails) -> None:
        """By position, because a preempted prompt is scored again from its beginning."""
        self._prompt_logprobs[start:] = details.prompt_logprobs
        self._prompt_top[start:] = map(top_tokens, details.prompt_top)
        self._prompt_ranks[start:] = details.prompt_ranks

    def hold(self, logprob: float) -> None:
        """Take the sequence's next token, for `add_held`."""
        self._held += 1
        if self._logprobs is not None:
            self._logprobs.append(logprob)

    def add_held(self) -> None:
        if not self._held:
            return
        ids = self.sequence.tokens[self._added : self._added + self._held]
        self._added, self._held = self._added + self._held, 0
        texts, deltas = self._text.extend(ids)
        logprobs = self._logprobs or repeat(0.0)
        self.state.add(list(map(Token, repeat(self._index), ids, logprobs, texts, deltas)))
        if self._logprobs:
            self._logprobs.clear()

    def add_next(self, logprob: float, top: TopTokens, reason: FinishReason | None) -> Token:
        """Take the sequence's next token, and make its event now."""
        self.add_held()
        token_id = self.sequence.tokens[self._added]
        self._added += 1
        text, delta, stop = self._text.push(token_id, reason)
        if stop:
            reason = "stop_sequence"
        token = Token(self._index, token_id, logprob, text, delta, reason, top, None, stop)
        if not self.last_token_at:
            cached, request = self.sequence.cached_tokens or 0, self.sequence.request
            scores = tuple(self._prompt_logprobs), tuple(self._prompt_top)
            token.prompt = PromptReport(cached, *scores, tuple(self._prompt_ranks))
            self.may_hold = not (request.stop or request.sampling.top_n)
            self._logprobs = None if request.sampling.logprobs == "none" else []
        self.state.add([token])
        return token
