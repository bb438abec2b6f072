"""POST /v1/chat/completions."""

import secrets
from collections.abc import Sequence

from shardline_router.api.context import Context
from shardline_router.api.openai.common import FINISH_REASONS, ChoicesReply, finite
from shardline_router.api.openai.schema import ChatBody
from shardline_router.chat.conversation import CallDelta, Json, TextDelta
from shardline_router.chat.reader import ReplyReader
from shardline_router.events import Token


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, context: Context) -> None:
        super().__init__(body, context)
        chat = body.to_conversation()
        prepared = body.prepare(context, chat)
        self.request = prepared.request
        self.samples = body.n
        self.prompt_characters = len(prepared.prompt)
        self._vocabulary = context.codec.vocabulary
        self._reports_logprobs = body.logprobs
        self._begun = [False] * body.n
        self._readers = [] if prepared.is_plain else [prepared.reader() for _ in range(body.n)]

    def chunk_choice(self, token: Token) -> Json:
        delta: Json = {"content": token.delta}
        finish = FINISH_REASONS[token.finish_reason]
        if self._readers:
            content, calls, finish = _read(self._readers[token.index], [token], finish)
            delta = {"content": content} if content else {}
            if calls:
                delta["tool_calls"] = [{"index": call.number, **_call(call)} for call in calls]
        if not self._begun[token.index]:
            self._begun[token.index] = True
            delta = {"role": "assistant", **delta}
        logprobs = self._logprobs([token]) if self._reports_logprobs else None
        return {"index": token.index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}

    def choices(self, outputs: Sequence[list[Token]]) -> list[Json]:
        return [self._choice(index, tokens) for index, tokens in enumerate(outputs)]

    def _choice(self, index: int, tokens: list[Token]) -> Json:
        text = "".join(token.delta for token in tokens)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        finish = FINISH_REASONS[tokens[-1].finish_reason]
        if self._readers:
            message["content"], calls, finish = _read(self._readers[index], tokens, finish)
            if calls:
                message["content"] = message["content"] or None
                message["tool_calls"] = [_call(call) for call in calls]
        logprobs = self._logprobs(tokens) if self._reports_logprobs else None
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": finish}

    def _logprobs(self, tokens: list[Token]) -> Json:
        content = [
            self._entry(token.id, token.logprob)
            | {"top_logprobs": [self._entry(*alternative) for alternative in token.top]}
            for token in tokens
            if token.finish_reason != "eos_token"  # it is no part of the content
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._vocabulary.label(token_id),
            "logprob": finite(logprob),
            "bytes": list(self._vocabulary[token_id].data),
        }


def _call(delta: CallDelta) -> Json:
    """Clients join every string that comes again, so the id and the name come once."""
    if delta.name is None:
        return {"function": {"arguments": delta.arguments}}
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": delta.name, "arguments": delta.arguments},
    }


def _read(
    reader: ReplyReader, tokens: list[Token], finish: str | None
) -> tuple[str, list[CallDelta], str | None]:
    """The content and the calls that `tokens` add, and the finish reason in view of the calls."""
    events = reader.read(tokens)
    content = "".join(event.text for event in events if isinstance(event, TextDelta))
    calls = [event for event in events if isinstance(event, CallDelta)]
    return content, calls, "tool_calls" if finish == "stop" and reader.made_whole_calls else finish
