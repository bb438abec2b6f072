"""POST /v1/chat/completions."""

import secrets
from collections.abc import Sequence

from shardline_router.api.context import Context
from shardline_router.api.openai.common import FINISH_REASONS, ChoicesReply, finite
from shardline_router.api.openai.schema import ChatBody
from shardline_router.chat.conversation import CallDelta, Json, ReasoningDelta, TextDelta
from shardline_router.events import Token


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, context: Context) -> None:
        super().__init__(body, context)
        chat = body.to_conversation()
        prepared = body.prepare(context, chat)
        self.request = body.scoring(prepared.request, context)
        self.samples = body.n
        self.prompt_characters = len(prepared.prompt)
        self._vocabulary = context.codec.vocabulary
        self._body = body
        self._reports_tokens = body.logprobs or body.return_token_ids
        self._begun = [False] * body.n
        self._readers = [] if prepared.is_plain else [prepared.reader() for _ in range(body.n)]
        self.says_only_text = not (self._readers or self._reports_tokens)

    def chunk_choice(self, token: Token) -> Json:
        delta: Json = {"content": token.delta}
        finish = FINISH_REASONS[token.finish_reason]
        if self._readers:
            delta, calls, finish = self._read([token], finish)
            if calls:
                delta["tool_calls"] = [{"index": call.number, **_call(call)} for call in calls]
        if not self._begun[token.index]:
            self._begun[token.index] = True
            delta = {"role": "assistant", **delta}
        choice = {"index": token.index, "delta": delta, "logprobs": None, "finish_reason": finish}
        return choice | self._report([token]) if self._reports_tokens else choice

    def beside_choices(self, token: Token) -> Json:
        return self._body.prompt_fields(self.request, self._vocabulary, token)

    def choices(self, outputs: Sequence[list[Token]]) -> list[Json]:
        return [self._choice(index, tokens) for index, tokens in enumerate(outputs)]

    def _choice(self, index: int, tokens: list[Token]) -> Json:
        text = "".join(token.delta for token in tokens)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        finish = FINISH_REASONS[tokens[-1].finish_reason]
        if self._readers:
            texts, calls, finish = self._read(tokens, finish)
            message |= {"content": None if calls else ""} | texts
            if calls:
                message["tool_calls"] = [_call(call) for call in calls]
        choice = {"index": index, "message": message, "logprobs": None, "finish_reason": finish}
        return choice | self._report(tokens)

    def _read(
        self, tokens: list[Token], finish: str | None
    ) -> tuple[Json, list[CallDelta], str | None]:
        """The texts and the calls that `tokens` add, and the finish reason in view of the calls."""
        reader = self._readers[tokens[0].index]
        events = reader.read(tokens)
        texts: Json = {}
        if content := "".join(e.text for e in events if isinstance(e, TextDelta)):
            texts["content"] = content
        reasoning = "".join(e.text for e in events if isinstance(e, ReasoningDelta))
        if reasoning and self._body.include_reasoning:  # clients know it by either name
            texts |= {"reasoning_content": reasoning, "reasoning": reasoning}
        calls = [event for event in events if isinstance(event, CallDelta)]
        return (
            texts,
            calls,
            "tool_calls" if finish == "stop" and reader.made_whole_calls else finish,
        )

    def _usage(self) -> Json:
        usage = super()._usage()
        if self._readers:
            reasoning = sum(reader.reasoning_tokens for reader in self._readers)
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage

    def _report(self, tokens: list[Token]) -> Json:
        report: Json = {}
        if self._body.return_token_ids:
            report["token_ids"] = [token.id for token in tokens]
        else:  # the end token is no part of the content, but each id needs its logprob
            tokens = [token for token in tokens if token.finish_reason != "eos_token"]
        if self._body.logprobs:
            report["logprobs"] = {"content": list(map(self._logprobs, tokens)), "refusal": None}
        return report

    def _logprobs(self, token: Token) -> Json:
        top = [self._entry(*alternative) for alternative in token.top[: self._body.top_logprobs]]
        return self._entry(token.id, token.logprob) | {"top_logprobs": top}

    def _entry(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._body.label(self._vocabulary, token_id),
            "logprob": finite(logprob),
            "bytes": list(self._vocabulary[token_id].data),
        }


def _call(delta: CallDelta) -> Json:
    """Clients join every string that comes again, so the id and the name come once."""
    kind, key = ("custom", "input") if delta.is_custom else ("function", "arguments")
    if delta.name is None:
        return {kind: {key: delta.arguments}}
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": kind,
        kind: {"name": delta.name, key: delta.arguments},
    }
