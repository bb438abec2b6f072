"""POST /v1/chat/completions."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from shardline_router.api.context import Context
from shardline_router.api.openai.common import (
    FINISH_REASONS,
    ChoicesReply,
    Json,
    finite,
    to_request,
)
from shardline_router.api.openai.conversation import chat_prompt, offered_tools
from shardline_router.api.openai.schema import ChatBody
from shardline_router.chat.tool_calls import CallFragment, CallReader
from shardline_router.chat.tools import Offer
from shardline_router.errors import InvalidRequest
from shardline_router.events import Token
from shardline_router.request import Request


def _translate(body: ChatBody, context: Context, prompt: str, offer: Offer | None) -> Request:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("`top_logprobs` needs `logprobs: true`", "top_logprobs")
    top_n = context.top_n(body.top_logprobs, "top_logprobs") if body.logprobs else None
    ids = context.prompt_ids(prompt, "messages", add_special_tokens=False)  # the template adds them
    limit_name = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
    limit = body.max_completion_tokens or body.max_tokens
    candidates = context.candidates(ids, body.n, body.seed, limit, limit_name)

    answer = body.response_format.rule("response_format") if body.response_format else None
    grammar = context.grammar(f"start: {answer}", "response_format") if answer else None
    if offer:
        grammar = context.grammar(context.codec.tools.grammar(offer, answer), "tools")
    request = to_request(body, context, candidates, top_n, grammar)
    # A call may open with a special token, which its reader has to see.
    shows_marker = offer is not None and context.codec.tools.has_special_marker
    return replace(
        request,
        continues_prompt=body.continue_final_message,
        allows_prose=answer is None,
        skip_special_tokens=body.skip_special_tokens and not shows_marker,
    )


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, context: Context) -> None:
        super().__init__(body, context)
        prompt, offer = chat_prompt(body, context), offered_tools(body)
        self.request = _translate(body, context, prompt, offer)
        self.samples = body.n
        self.prompt_characters = len(prompt)
        self._vocabulary = context.codec.vocabulary
        self._reports_logprobs = body.logprobs
        self._begun = [False] * body.n
        tools, prose = context.codec.tools, self.request.allows_prose
        self._readers = [tools.reader(offer, prose) for _ in range(body.n) if offer]

    def chunk_choice(self, token: Token) -> Json:
        delta: Json = {"content": token.delta}
        finish = FINISH_REASONS[token.finish_reason]
        if self._readers:
            reader = self._readers[token.index]
            content, fragments = reader.feed(token.delta, is_last=finish is not None)
            delta = {"content": content} if content else {}
            if fragments:
                delta["tool_calls"] = [{"index": f.index, **_call(f)} for f in fragments]
            finish = _finish_with_tools(finish, reader)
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
            message["content"], calls = self._readers[index].feed(text, is_last=True)
            if calls:
                message["content"] = message["content"] or None
                message["tool_calls"] = [_call(call) for call in calls]
            finish = _finish_with_tools(finish, self._readers[index])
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


def _call(fragment: CallFragment) -> Json:
    """Clients join every string that comes again, so the id and the name come once."""
    if fragment.name is None:
        return {"function": {"arguments": fragment.arguments}}
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": fragment.name, "arguments": fragment.arguments},
    }


def _finish_with_tools(finish: str | None, reader: CallReader) -> str | None:
    return "tool_calls" if finish == "stop" and reader.made_whole_calls else finish
