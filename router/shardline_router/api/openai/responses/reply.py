"""A response and its events."""

import secrets
import time

from shardline_router.api.chat_options import FieldNames
from shardline_router.api.context import Context
from shardline_router.api.openai.common import finite
from shardline_router.api.openai.responses.history import for_store, gather_items
from shardline_router.api.openai.responses.output import OutputItem
from shardline_router.api.openai.responses.schema import (
    ResponseBody,
    ResponseTool,
    ResponseToolChoice,
    TextFormat,
)
from shardline_router.api.openai.responses.store import ResponseStore, StoredResponse
from shardline_router.api.openai.responses.tools import offered_tools, without_idle_search
from shardline_router.api.openai.responses.translate import to_conversation
from shardline_router.api.turn_body import encode_reasoning
from shardline_router.api.turn_reply import Part, TurnReply
from shardline_router.chat.conversation import Event, Json, TextDelta
from shardline_router.errors import RequestError
from shardline_router.events import Token
from shardline_router.http.wire import Dialect, dump
from shardline_router.scheduling.accounts import Key

_NAMES = FieldNames("input", "max_output_tokens", "text.format")
_REPEATED = {
    "instructions",
    "max_output_tokens",
    "max_tool_calls",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "prompt_cache_key",
    "safety_identifier",
    "store",
    "top_logprobs",
}


class ResponseReply(TurnReply):
    def __init__(
        self, store: ResponseStore, key: Key, body: ResponseBody, context: Context
    ) -> None:
        items = gather_items(body, store, key, context.api.payload_limit)
        self._tools = offered_tools(body.tools, items)
        chat = to_conversation(body, items, self._tools)
        super().__init__(body, context, chat, _NAMES, body.max_output_tokens)
        self._store, self._key = store, key
        self._inputs = for_store(items) if body.store else {}
        self._encodes_reasoning = not body.store or "reasoning.encrypted_content" in body.include
        self._wants_summary = body.reasoning.summary is not None
        self._vocabulary = context.codec.vocabulary
        self._reports_logprobs = body.options.logprobs
        self._logprobs: list[Json] = []  # of the tokens whose text is still held back
        self._sent = 0
        self._open: OutputItem  # the latest
        self._response: Json = {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": context.model.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "temperature": self.request.sampling.temperature,
            "top_p": self.request.sampling.top_p,
            "presence_penalty": self.request.sampling.presence_penalty,
            "frequency_penalty": self.request.sampling.frequency_penalty,
            "reasoning": body.reasoning.model_dump(),
            **_settings(body),
        }

    def send(self, kind: str, **fields: object) -> None:
        super().send(kind, sequence_number=self._sent, **fields)
        self._sent += 1

    def first_events(self) -> bytes:
        self.send("response.created", response=self._response)
        self.send("response.in_progress", response=self._response)
        return self.flush()

    def read(self, token: Token) -> list[Event]:
        thought = self.reader.reasoning_tokens
        events = super().read(token)
        if self._reports_logprobs and token.finish_reason != "eos_token":
            top = [self._logprob(*alternative) for alternative in token.top]
            self._logprobs.append(self._logprob(token.id, token.logprob) | {"top_logprobs": top})
            is_other = bool(events) or self.reader.reasoning_tokens > thought
            if is_other and not any(isinstance(event, TextDelta) for event in events):
                self._logprobs = []
        return events

    def open_part(self, part: Part) -> None:
        item = self._open = OutputItem(part, self._tools.get(part.name), self._wants_summary)
        added = item.to_json("in_progress")
        self.send("response.output_item.added", output_index=part.index, item=added)
        if item.kind.part_type:
            self.send(f"response.{item.kind.part_events}.added", **item.place, part=item.content())

    def extend_part(self, part: Part, text: str) -> None:
        item, extra = self._open, {}
        if part.kind == "text":
            extra["logprobs"], self._logprobs = self._logprobs, []
            item.logprobs += extra["logprobs"]
        if item.kind.events:
            self.send(f"response.{item.kind.events}.delta", **item.place, delta=text, **extra)

    def close_part(self, part: Part) -> None:
        item, done = self._open, self._closed(part)
        if item.kind.events:
            fields: Json = {item.kind.field: part.text}
            if part.kind == "text":
                fields["logprobs"] = item.logprobs
            elif part.kind == "call":
                fields["name"] = done["name"]
            self.send(f"response.{item.kind.events}.done", **item.place, **fields)
        if item.kind.part_type:
            self.send(f"response.{item.kind.part_events}.done", **item.place, part=item.content())
        self.send("response.output_item.done", output_index=part.index, item=done)

    def finish(self, last: Token) -> None:
        if last.finish_reason == "length":
            self._conclude("incomplete", incomplete_details={"reason": "max_output_tokens"})
        else:
            self._conclude("completed", completed_at=int(time.time()))

    def error_events(self, dialect: Dialect, error: RequestError) -> bytes:
        if len(self._response["output"]) < len(self.parts):
            # It gets no `.done` event, on which an agent would run half a call.
            self.parts[-1].is_whole = False
            self._closed(self.parts[-1])
        fields = {"code": "server_error", "message": error.message, "param": error.param}
        # The reference has these fields at the top. OpenAI's client raises only for nested ones.
        self.send("error", **fields, error={"type": "server_error", **fields})
        self._conclude("failed", error={"code": "server_error", "message": error.message})
        return self.flush()

    def result(self) -> Json:
        return self._response

    def _closed(self, part: Part) -> Json:
        item = self._open.to_json("completed" if part.is_whole else "incomplete")
        if part.kind == "reasoning" and self._encodes_reasoning:
            item["encrypted_content"] = encode_reasoning(part.text)
        self._response["output"].append(item)
        return item

    def _conclude(self, status: str, **fields: object) -> None:
        response = self._response
        response |= {"status": status, "usage": self._usage(), **fields}
        if response["store"]:
            outputs = {item["id"]: dump(item) for item in response["output"]}
            stored = StoredResponse(dump(response), self._inputs, outputs)
            response["store"] = self._store.put(self._key, response["id"], stored)
        self.send(f"response.{status}", response=response)

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reader.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }

    def _logprob(self, token_id: int, logprob: float) -> Json:
        return {
            "token": self._vocabulary.label(token_id),
            "logprob": finite(logprob),
            "bytes": list(self._vocabulary[token_id].data),
        }


def _settings(body: ResponseBody) -> Json:
    """A response repeats its request's settings, as they were applied."""
    return body.model_dump(include=_REPEATED) | {
        "tools": [_described(tool) for tool in without_idle_search(body.tools)],
        "tool_choice": _choice(body.tool_choice),
        "text": {"format": _format(body.text.format)},
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
    }


def _described(tool: ResponseTool) -> Json:
    sent = tool.model_dump(exclude_unset=True)
    if tool.type == "function":
        return {"description": None, "parameters": None, "strict": False} | sent
    return {"description": ""} | sent if tool.type == "namespace" else sent


def _choice(choice: str | ResponseToolChoice) -> object:
    if isinstance(choice, str):
        return choice
    mode = {"mode": choice.mode} if choice.type == "allowed_tools" else {}
    return choice.model_dump(exclude_unset=True) | mode


def _format(form: TextFormat | None) -> Json:
    if form and form.type == "json_schema":
        return form.model_dump()
    return {"type": form.type if form else "text"}
