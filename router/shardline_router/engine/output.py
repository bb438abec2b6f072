"""Turns the ids that one sequence is given into the events of its request."""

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


class TextStreams(Protocol):
    def stream(self, request: Request, candidate: Candidate) -> TextStream: ...


class Output:
    def __init__(
        self, state: RequestState, index: int, sequence: Sequence, text: TextStream
    ) -> None:
        self.state = state
        self.guide: Guide | None = None
        self.last_token_at = 0.0  # 0 until its first
        self._index = index
        self._sequence = sequence
        self._text = text
        self._prompt_logprobs: list[float] = []
        self._prompt_top: list[TopTokens] = []
        self._prompt_ranks: list[int] = []

    def add_scores(self, start: int, details: pb.ChunkDetails) -> None:
        """By position, because a preempted prompt is scored again from its beginning."""
        self._prompt_logprobs[start:] = details.prompt_logprobs
        self._prompt_top[start:] = map(top_tokens, details.prompt_top)
        self._prompt_ranks[start:] = details.prompt_ranks

    def add_token(
        self, token_id: int, logprob: float, top: TopTokens, reason: FinishReason | None
    ) -> FinishReason | None:
        """Return why the sequence has finished, if it has."""
        text, delta, stop = self._text.push(token_id, reason)
        if stop:
            reason = "stop_sequence"
        token = Token(self._index, token_id, logprob, text, delta, reason, top, None, stop)
        if not self.last_token_at:
            cached = self._sequence.cached_tokens or 0
            scores = tuple(self._prompt_logprobs), tuple(self._prompt_top)
            token.prompt = PromptReport(cached, *scores, tuple(self._prompt_ranks))
        self.state.add(token)
        return reason
