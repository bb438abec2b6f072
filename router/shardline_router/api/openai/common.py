"""What chat and completions share: the envelope of a reply, and usage."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii

from shardline_router.api.context import Context
from shardline_router.api.exchange import Reply
from shardline_router.api.openai.rollouts import RolloutOptions
from shardline_router.api.version import system_fingerprint
from shardline_router.chat.conversation import Json
from shardline_router.events import Token
from shardline_router.http.wire import dump_line, event

FINISH_REASONS = {None: None, "length": "length", "eos_token": "stop", "stop_sequence": "stop"}
_LOWEST_LOGPROB = -9999.0  # OpenAI's, since JSON has no -inf


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


class ChoicesReply(Reply):
    """A reply that is a list of choices, or a stream of chunks with one choice each."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    counts_output = True
    says_only_text: bool  # a choice's chunks differ in nothing else, but for the first and the last

    def __init__(self, body: RolloutOptions, context: Context) -> None:
        self.streamed = body.stream
        self._options = body.stream_options
        self._is_short = not (self._options.continuous_usage_stats or body.return_token_ids)
        self._envelope = {
            "id": self.id_prefix + secrets.token_hex(12),
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": context.model.name,
        }
        self._chunk_tail = b'],"usage":null}\n\n' if self._options.include_usage else b"]}\n\n"
        self._around_text: tuple[str, str] | None = None  # the rest of such a chunk
        self._generated = 0
        self._cached = 0

    def name_weights(self, fingerprint: str) -> None:
        self._envelope["system_fingerprint"] = system_fingerprint(fingerprint)
        # Most of a chunk never changes, so it is written once.
        self._chunk_head = b"data: " + dump_line(self._envelope)[:-1] + b',"choices":['

    @abstractmethod
    def chunk_choice(self, token: Token) -> Json: ...

    @abstractmethod
    def choices(self, outputs: Sequence[list[Token]]) -> list[Json]: ...

    def beside_choices(self, token: Token) -> Json:
        """What the envelope says of the prompt, given the first token of a reply or a chunk."""
        return {}

    def events(self, tokens: list[Token]) -> bytes:
        if not self._around_text or tokens[-1].finish_reason:
            return super().events(tokens)
        self._generated += len(tokens)
        before, after = self._around_text
        texts = [encode_basestring_ascii(token.delta) for token in tokens]
        return f"{before}{(after + before).join(texts)}{after}".encode()

    def event(self, token: Token) -> bytes:
        self._count(token)
        if self._is_short:
            chunk_bytes = self._short_chunk(token)
            if token.prompt and self.says_only_text and len(self.request.candidates) == 1:
                blank = self._short_chunk(Token(0, token.id, 0.0, "", "\0")).decode()
                before, _, after = blank.rpartition(encode_basestring_ascii("\0"))
                self._around_text = before, after
            return chunk_bytes
        choice = self.chunk_choice(token)
        chunk = {**self._envelope, "choices": [choice], **self.beside_choices(token)}
        if self._options.continuous_usage_stats:
            return event(chunk | {"usage": self._usage()})
        return event(chunk | {"usage": None} if self._options.include_usage else chunk)

    def last_events(self) -> bytes:
        if not self._options.include_usage:
            return b""
        return event({**self._envelope, "choices": [], "usage": self._usage()})

    def whole(self, outputs: Sequence[list[Token]]) -> object:
        for tokens in outputs:
            for token in tokens:
                self._count(token)
        reply = {**self._envelope, "choices": self.choices(outputs), "usage": self._usage()}
        return reply | self.beside_choices(outputs[0][0])

    def _short_chunk(self, token: Token) -> bytes:
        return self._chunk_head + dump_line(self.chunk_choice(token)) + self._chunk_tail

    def _count(self, token: Token) -> None:
        self._generated += 1
        if token.prompt and token.index % self.samples == 0:  # a prompt is counted once
            self._cached += token.prompt.cached_tokens

    def _usage(self) -> Json:
        prompt, generated = self.prompt_tokens, self._generated if self.counts_output else 0
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        }
