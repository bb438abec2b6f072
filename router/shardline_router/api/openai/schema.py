"""OpenAI's request bodies, with the extra fields that vLLM's and TGI's clients send."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from shardline_router.api.chat_options import ChatOptions
from shardline_router.api.context import check_limit, refuse_if
from shardline_router.api.openai.peer_reasoning import PeerReasoning
from shardline_router.api.openai.rollouts import RolloutOptions
from shardline_router.api.peer_fields import UNSUPPORTED_IN_CHAT
from shardline_router.chat.conversation import (
    Conversation,
    Json,
    image_part,
    joined,
    past_call,
    past_custom_call,
)
from shardline_router.config import ApiConfig
from shardline_router.errors import InvalidRequest
from shardline_router.http import bounds
from shardline_router.http.body import Fields, Integer, Items


class CompletionBody(RolloutOptions):
    prompt: str | Items[str] | Items[Integer] | Items[Items[Integer]] = Field(
        description="A text or its token ids, or a list of either."
    )
    max_tokens: Integer | None = Field(
        None, ge=-1, description="Default: 16. 0 needs `echo`, and -1 fills the context."
    )
    best_of: Integer | None = Field(None, ge=1, description="Sample this many, return the best n.")
    logprobs: Integer | None = Field(None, ge=0, description="Alternatives to report per token.")
    echo: bool = Field(False, description="Put the prompt first, in the text and the logprobs.")
    add_special_tokens: bool = Field(True, description="Add the tokenizer's own, such as BOS.")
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


class ImageUrl(Fields):
    url: str = Field(description="A `data:` URL, or one on a host of --image-hosts.")


class ContentPart(Fields):
    type: Literal["text", "refusal", "image_url"] = Field("text", description="Audio is refused.")
    text: str = Field("", description="The text, if that is its type.")
    refusal: str = Field("", description="An earlier refusal, which is read as text.")
    image_url: ImageUrl | str | None = Field(None, description="The image, if that is its type.")

    def as_text(self, param: str) -> str:
        if self.type == "image_url":
            url = self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url
            refuse_if(not url, f"{param}.image_url", "is required")
            return image_part(url or "")
        is_empty = self.model_fields_set.isdisjoint({"text", "refusal"})
        refuse_if(is_empty, f"{param}.text", "is required")
        return self.text + self.refusal


class PastFunction(Fields):
    name: str = Field(description="The function that was called.")
    arguments: str | dict[str, Any] = Field("{}", description="A JSON object, or its text.")


class PastCustom(Fields):
    name: str = Field(description="The custom tool that was called.")
    input: str = Field("", description="The text that it was given.")


class PastCall(Fields):
    id: str | int = Field("", description="Its result has this as `tool_call_id`.")
    function: PastFunction | None = Field(None, description="The call, if it was to a function.")
    custom: PastCustom | None = Field(None, description="The call, if it was to a custom tool.")

    def for_template(self, param: str) -> Json:
        if self.custom:
            return past_custom_call(str(self.id), self.custom.name, self.custom.input)
        if self.function is None:
            raise InvalidRequest(f"`{param}.function` is required", f"{param}.function")
        return past_call(str(self.id), self.function.name, self.function.arguments)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"] = Field(
        description="Who speaks. `developer` is read as `system`."
    )
    function_call: None = Field(None, description="Refused: send `tool_calls`.")
    content: str | Annotated[Items[ContentPart], Field(max_length=bounds.CONTENT_PARTS)] | None = (
        Field(None, description="A text, or parts that are joined.")
    )
    name: str | None = Field(None, description="The speaker's name, for the template.")
    reasoning_content: str | None = Field(None, description="An assistant's earlier reasoning.")
    reasoning: Any = Field(None, description="If a text, another name for `reasoning_content`.")
    refusal: str | None = Field(None, description="Stands in for an empty `content`.")
    tool_calls: Items[PastCall] = Field(
        [], max_length=bounds.TOOLS, description="The calls that an assistant made."
    )
    tool_call_id: str | None = Field(None, description="The call that a tool's message answers.")

    def for_template(self, place: int) -> Json:
        content, param = self.content, f"messages[{place}].content"
        refuse_if(content is None and self.role not in ("assistant", "tool"), param, "is required")
        if isinstance(content, list):
            content = joined([part.as_text(f"{param}[{n}]") for n, part in enumerate(content)])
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


class _Messages(RolloutOptions):  # a base, so that /docs lists them before the chat options
    messages: Items[Message] = Field(
        min_length=1,
        max_length=bounds.MESSAGES,
        description="The conversation so far, oldest first.",
    )


class ChatBody(PeerReasoning, ChatOptions, _Messages):
    unsupported = UNSUPPORTED_IN_CHAT

    @model_validator(mode="after")
    def _read_peer_reasoning(self) -> Self:
        for name, value in self.reasoning_fields().items():
            if name not in self.model_fields_set:
                setattr(self, name, value)
        return self

    def to_conversation(self) -> Conversation:
        messages = (message.for_template(place) for place, message in enumerate(self.messages))
        chat = self.conversation(messages)
        if self.return_token_ids and self.tool_choice == "none":
            # A trainer shows the model its tools, and reads the calls from the ids itself.
            tools = [tool.to_tool(place) for place, tool in enumerate(self.tools)]
            return replace(chat, tools=tools, allowed_tools=frozenset())
        return chat
