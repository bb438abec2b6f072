"""A message and its events."""

import secrets

from shardline_router.api.anthropic.schema import MessagesBody
from shardline_router.api.anthropic.translate import to_conversation
from shardline_router.api.chat_options import FieldNames
from shardline_router.api.context import Context, check_limit
from shardline_router.api.turn_body import encode_reasoning
from shardline_router.api.turn_reply import Part, TurnReply
from shardline_router.chat.conversation import Event, Json
from shardline_router.errors import RequestError
from shardline_router.events import Token
from shardline_router.http.wire import Dialect

_NAMES = FieldNames(format="output_config.format")
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(TurnReply):
    def __init__(self, body: MessagesBody, context: Context) -> None:
        most = context.api.max_stop_sequences
        check_limit("stop_sequences", len(body.stop_sequences), most, "--max-stop-sequences")
        super().__init__(body, context, to_conversation(body), _NAMES, body.max_tokens)
        self._id = f"msg_{secrets.token_hex(12)}"
        self._model = context.model.name
        self._max_tokens = body.max_tokens
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._blocks: list[Json] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._ending |= {"stop_details": None, "container": None}

    def read(self, token: Token) -> list[Event]:
        events = super().read(token)
        if self.output_tokens == 1:  # only now is it known how much came from the cache
            self.send("message_start", message=self.result())
        return events

    def open_part(self, part: Part) -> None:
        self.send("content_block_start", index=part.index, content_block=_empty_block(part))

    def extend_part(self, part: Part, text: str) -> None:
        if part.kind != "reasoning" or not self._hides_thinking:
            kind, field = _DELTAS[part.kind]
            self.send("content_block_delta", index=part.index, delta={"type": kind, field: text})

    def close_part(self, part: Part) -> None:
        block = _empty_block(part)
        if part.kind == "text":
            block["text"] = part.text
        elif part.kind == "call":
            block["input"] = part.arguments
        else:
            # Clients drop a thinking block with no signature. One with no text needs it there.
            shown, hidden = ("", part.text) if self._hides_thinking else (part.text, "")
            block |= {"thinking": shown, "signature": encode_reasoning(hidden)}
            delta = {"type": "signature_delta", "signature": block["signature"]}
            self.send("content_block_delta", index=part.index, delta=delta)
        self._blocks.append(block)
        self.send("content_block_stop", index=part.index)

    def finish(self, last: Token) -> None:
        reason = self._stop_reason(last)
        stop = last.stop if reason == "stop_sequence" else None
        self._ending |= {"stop_reason": reason, "stop_sequence": stop}
        self.send("message_delta", delta=self._ending, usage=self._usage())
        self.send("message_stop")

    def error_events(self, dialect: Dialect, error: RequestError) -> bytes:
        return self.flush() + b"event: error\n" + dialect.error_event(error)

    def result(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": self._blocks,
            **self._ending,
            "usage": self._usage(),
        }

    def _stop_reason(self, last: Token) -> str:
        if last.finish_reason == "length":
            at_ceiling = self.output_tokens == self._max_tokens
            return "max_tokens" if at_ceiling else "model_context_window_exceeded"
        if self.reader.made_whole_calls:
            return "tool_use"
        return "stop_sequence" if last.stop else "end_turn"

    def _usage(self) -> Json:
        """Anthropic's three input counts add up to the prompt."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"thinking_tokens": self.reader.reasoning_tokens},
            **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
        }


def _empty_block(part: Part) -> Json:
    if part.kind == "call":
        use = {"id": f"toolu_{part.key}", "name": part.name, "caller": {"type": "direct"}}
        return {"type": "tool_use", **use, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": "", "citations": None}
