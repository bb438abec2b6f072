"""The body of a request for a response."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, model_validator

from shardline_router.api.turn_body import Needs, TurnBody, Typed
from shardline_router.chat.conversation import Effort, Json
from shardline_router.http import bounds
from shardline_router.http.body import Fields, Integer, Items

MAX_ITEMS = 4 * bounds.MESSAGES  # a turn may be reasoning, text and several calls

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class ToolInputFormat(Typed):
    needs: ClassVar[Needs] = {"grammar": ("syntax", "definition")}
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class ResponseTool(Typed):
    needs: ClassVar[Needs] = {
        "function": ("name",),
        "custom": ("name",),
        "namespace": ("name", "tools"),
    }
    type: str = Field(description="function, custom, namespace or tool_search.")
    name: Name = ""
    description: str = ""
    parameters: dict[str, Any] | None = Field(None, description="A JSON Schema.")
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")
    format: ToolInputFormat | None = Field(None, description="Of a custom tool's input.")
    tools: "Items[ResponseTool]" = Field([], max_length=bounds.TOOLS, description="A namespace's.")
    execution: str = Field("server", description="Of tool_search. Only `client` is supported.")
    external_web_access: bool | None = Field(None, description="Of web_search.")


class ToolName(Typed):
    needs: ClassVar[Needs] = {"function": ("name",), "custom": ("name",)}
    type: Literal["function", "custom"]
    name: str = ""
    namespace: str = ""


class ResponseToolChoice(ToolName):
    needs: ClassVar[Needs] = {**ToolName.needs, "allowed_tools": ("tools",)}
    type: Literal["function", "custom", "allowed_tools"]  # type: ignore[assignment]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ToolName] = Field([], max_length=bounds.TOOLS)


class TextFormat(Typed):
    model_config = ConfigDict(serialize_by_alias=True)
    type: Literal["text", "json_object", "json_schema"]
    name: str = "output"
    description: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> "TextFormat":
        if self.type == "json_schema" and self.definition is None:
            raise ValueError("of type json_schema needs `schema`")
        return self


class TextConfig(Fields):
    format: TextFormat | None = None


class ReasoningConfig(Fields):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = Field(
        default=None,
        description="Any value puts the whole reasoning in `summary`.",
    )


class ItemPart(Typed):
    needs: ClassVar[Needs] = {
        **dict.fromkeys(("input_text", "output_text", "summary_text", "reasoning_text"), ("text",)),
        "text": ("text",),
        "refusal": ("refusal",),
    }
    type: Literal["input_text", "output_text", "text", "refusal", "summary_text", "reasoning_text"]
    text: str = ""
    refusal: str = ""


Content = str | Annotated[Items[ItemPart], Field(max_length=bounds.CONTENT_PARTS)]


class Item(Typed):
    needs: ClassVar[Needs] = {
        "message": ("role", "content"),
        "function_call": ("call_id", "name"),
        "function_call_output": ("output",),
        "custom_tool_call": ("call_id", "name", "input"),
        "custom_tool_call_output": ("call_id", "output"),
        "tool_search_output": ("tools",),
        "additional_tools": ("tools",),
        "item_reference": ("id",),
    }
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "tool_search_call",
        "tool_search_output",
        "additional_tools",
        "configuration_update",
        "item_reference",
    ] = "message"
    id: str = ""
    status: str = "completed"
    role: Literal["user", "assistant", "system", "developer"] = "user"
    content: Content = ""
    summary: Content = ""
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str | dict[str, Any] = "{}"
    input: str = ""
    output: Content = ""
    tools: Items[ResponseTool] = Field([], max_length=bounds.TOOLS)
    reasoning: ReasoningConfig | None = Field(None, description="Of a configuration_update.")
    text: None = Field(None, description="Refused: send the request's `text`.")

    @model_validator(mode="before")
    @classmethod
    def _infer_reference(cls, data: object) -> object:
        if isinstance(data, dict) and {k for k, v in data.items() if v is not None} == {"id"}:
            return data | {"type": "item_reference"}
        return data


class ResponseBody(TurnBody):
    unsupported: ClassVar = ("background", "conversation", "prompt", "moderation")

    input: str | Annotated[Items[Item], Field(max_length=MAX_ITEMS)] = Field([])
    instructions: str | None = Field(None, description="Not inherited from a previous response.")
    previous_response_id: str | None = None
    store: bool = Field(True, description="Keep the response, in memory.")
    max_output_tokens: Integer | None = Field(None, ge=1, description="It may exceed the context.")
    tools: Items[ResponseTool] = Field([], max_length=bounds.TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = Field(default_factory=TextConfig)
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    include: Items[str] = Field(
        [], description="`reasoning.encrypted_content` or `message.output_text.logprobs`."
    )
    top_logprobs: Integer = Field(0, ge=0)
    max_tool_calls: Integer | None = Field(None, description="It counts only hosted tools.")
    prompt_cache_key: str | None = Field(None, description="Not needed. See `cache_salt`.")
    safety_identifier: str | None = Field(None, description="Returned as it is.")
    metadata: dict[str, str] = Field({}, description="Returned as it is.")

    def chat_fields(self) -> Json:
        fields: Json = {}
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            fields |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        if (form := self.text.format) and form.type != "text":
            sent = form.model_dump(exclude={"type"}) | {"strict": bool(form.strict)}
            schema = sent if form.type == "json_schema" else None
            fields["response_format"] = {"type": form.type, "json_schema": schema}
        return fields

    @property
    def has_grammar(self) -> bool:
        return self.options.has_grammar or bool(self.tools)

    @property
    def is_heavy(self) -> bool:
        """Stored items may be long, and items may bring tools."""
        items = [] if isinstance(self.input, str) else self.input
        brings_more = any(item.tools or item.type == "item_reference" for item in items)
        return self.has_grammar or brings_more or self.previous_response_id is not None
