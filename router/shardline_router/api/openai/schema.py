"""OpenAI's request bodies, with the extra fields that vLLM's and TGI's clients send."""

from typing import Annotated, Any, Literal

from pydantic import Field

from shardline_router.api.chat_options import ChatOptions
from shardline_router.api.context import check_limit, refuse_if
from shardline_router.api.options import GenerationOptions
from shardline_router.api.peer_fields import UNSUPPORTED_IN_CHAT
from shardline_router.chat.conversation import (
    Conversation,
    Json,
    joined,
    past_call,
    past_custom_call,
)
from shardline_router.config import ApiConfig
from shardline_router.errors import InvalidRequest
from shardline_router.http import bounds
from shardline_router.http.body import Fields, Integer, Items


class CompletionBody(GenerationOptions):
    prompt: str | Items[str] | Items[Integer] | Items[Items[Integer]]
    max_tokens: Integer | None = Field(
        None, ge=-1, description="Default: 16. 0 needs `echo`, and -1 fills the context."
    )
    best_of: Integer | None = Field(None, ge=1, description="Sample this many, return the best n.")
    logprobs: Integer | None = Field(None, ge=0, description="Alternatives to report per token.")
    echo: bool = Field(False, description="Put the prompt first, in the text and the logprobs.")
    add_special_tokens: bool = True
    suffix: str = Field("", description="Not supported: refused.")

    @property
    def prompts(self) -> list[Any]:
        """Each is a string or a list of token ids."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def samples(self) -> int:
        return max(self.n, self.best_of or 1)

    def sequences(self, api: ApiConfig) -> int:
        prompts = len(self.prompts)
        check_limit("prompt", prompts, api.max_client_batch_size, "--max-client-batch-size")
        if self.samples > self.n:
            check_limit("best_of", self.samples, api.max_best_of, "--max-best-of")
        return prompts * self.samples


class ContentPart(Fields):
    type: Literal["text", "refusal"] = Field("text", description="Images and audio are refused.")
    text: str = ""
    refusal: str = ""


class PastFunction(Fields):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastCustom(Fields):
    name: str
    input: str = ""


class PastCall(Fields):
    id: str | int = ""
    function: PastFunction | None = None
    custom: PastCustom | None = None

    def for_template(self, param: str) -> Json:
        if self.custom:
            return past_custom_call(str(self.id), self.custom.name, self.custom.input)
        if self.function is None:
            raise InvalidRequest(f"`{param}.function` is required", f"{param}.function")
        return past_call(str(self.id), self.function.name, self.function.arguments)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    function_call: None = Field(None, description="Refused: send `tool_calls`.")
    content: str | Annotated[Items[ContentPart], Field(max_length=bounds.CONTENT_PARTS)] | None = (
        None
    )
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = Field(None, description="If a text, another name for `reasoning_content`.")
    refusal: str | None = None
    tool_calls: Items[PastCall] = Field([], max_length=bounds.TOOLS)
    tool_call_id: str | None = None

    def for_template(self, place: int) -> Json:
        content, param = self.content, f"messages[{place}].content"
        refuse_if(content is None and self.role not in ("assistant", "tool"), param, "is required")
        if isinstance(content, list):
            for number, part in enumerate(content):
                is_empty = part.model_fields_set.isdisjoint({"text", "refusal"})
                refuse_if(is_empty, f"{param}[{number}].text", "is required")
            content = joined([part.text + part.refusal for part in content])
        reasoning = self.reasoning if isinstance(self.reasoning, str) else None
        calls = [
            call.for_template(f"messages[{place}].tool_calls[{number}]")
            for number, call in enumerate(self.tool_calls)
        ]
        turn: Json = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content or self.refusal or "",
            "name": self.name,
            "reasoning_content": self.reasoning_content or reasoning or None,
            "tool_calls": calls or None,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in turn.items() if value is not None}


class _Messages(GenerationOptions):  # a base, so that /docs lists them before the chat options
    messages: Items[Message] = Field(min_length=1, max_length=bounds.MESSAGES)


class ChatBody(ChatOptions, _Messages):
    unsupported = UNSUPPORTED_IN_CHAT

    def to_conversation(self) -> Conversation:
        messages = (message.for_template(place) for place, message in enumerate(self.messages))
        return self.conversation(messages)
