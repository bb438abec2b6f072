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
    type: Literal["text", "grammar"] = Field(
        description="Any text, or text that matches a grammar."
    )
    syntax: Literal["lark", "regex"] = Field("lark", description="The language of `definition`.")
    definition: str = Field("", description="The grammar that the input must match.")


class ResponseTool(Typed):
    needs: ClassVar[Needs] = {
        "function": ("name",),
        "custom": ("name",),
        "namespace": ("name", "tools"),
    }
    type: str = Field(description="function, custom, namespace or tool_search.")
    name: Name = Field("", description="The name that the model calls it by.")
    description: str = Field("", description="Tells the model what the tool does.")
    parameters: dict[str, Any] | None = Field(None, description="A JSON Schema.")
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")
    format: ToolInputFormat | None = Field(None, description="Of a custom tool's input.")
    tools: "Items[ResponseTool]" = Field([], max_length=bounds.TOOLS, description="A namespace's.")
    execution: str = Field("server", description="Of tool_search. Only `client` is supported.")
    external_web_access: bool | None = Field(None, description="Of web_search.")


class ToolName(Typed):
    needs: ClassVar[Needs] = {"function": ("name",), "custom": ("name",)}
    type: Literal["function", "custom"] = Field(description="The kind of tool.")
    name: str = Field("", description="The tool's name.")
    namespace: str = Field("", description="The namespace that holds it, if any.")


class ResponseToolChoice(ToolName):
    needs: ClassVar[Needs] = {**ToolName.needs, "allowed_tools": ("tools",)}
    type: Literal["function", "custom", "allowed_tools"] = Field(
        description="One tool that must be called, or a list of those allowed."
    )  # type: ignore[assignment]
    mode: Literal["auto", "required"] = Field(
        "auto", description="Of allowed_tools: whether a call is required."
    )
    tools: Items[ToolName] = Field(
        [], max_length=bounds.TOOLS, description="Of allowed_tools: the only ones to call."
    )


class TextFormat(Typed):
    model_config = ConfigDict(serialize_by_alias=True)
    type: Literal["text", "json_object", "json_schema"] = Field(
        description="Any text, any JSON object, or JSON that matches `schema`."
    )
    name: str = Field("output", description="Returned as it is.")
    description: str | None = Field(None, description="Returned as it is.")
    definition: dict[str, Any] | None = Field(
        None, alias="schema", description="The JSON Schema that the output must match."
    )
    strict: bool | None = Field(
        None, description="Refuse a schema that cannot be enforced in full."
    )

    @model_validator(mode="after")
    def _check_schema(self) -> "TextFormat":
        if self.type == "json_schema" and self.definition is None:
            raise ValueError("of type json_schema needs `schema`")
        return self


class TextConfig(Fields):
    format: TextFormat | None = Field(
        default=None, description="Hold the output to JSON or a schema."
    )


class ReasoningConfig(Fields):
    effort: Effort | None = Field(default=None, description="How much to reason, for the template.")
    summary: Literal["auto", "concise", "detailed"] | None = Field(
        default=None,
        description="Any value puts the whole reasoning in `summary`.",
    )


class ItemPart(Typed):
    needs: ClassVar[Needs] = {
        **dict.fromkeys(("input_text", "output_text", "summary_text", "reasoning_text"), ("text",)),
        "text": ("text",),
        "refusal": ("refusal",),
        "input_image": ("image_url",),
    }
    type: Literal[
        "input_text",
        "output_text",
        "text",
        "refusal",
        "summary_text",
        "reasoning_text",
        "input_image",
    ] = Field(description="All but an image are read as text. Files are refused.")
    text: str = Field("", description="Of any type but refusal and input_image.")
    image_url: str = Field("", description="A `data:` URL, or one on a host of --image-hosts.")
    refusal: str = Field("", description="An earlier refusal, which is read as text.")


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
    ] = Field("message", description="Decides which other fields are read.")
    id: str = Field("", description="Its own id, or the stored item that it refers to.")
    status: str = Field("completed", description="Returned as it is.")
    role: Literal["user", "assistant", "system", "developer"] = Field(
        "user", description="Who speaks in a message."
    )
    content: Content = Field("", description="Of a message or of reasoning.")
    summary: Content = Field("", description="Of reasoning: read if it has no other text.")
    encrypted_content: str = Field("", description="Of reasoning: as a reply gave it.")
    call_id: str = Field("", description="Joins a call and its output.")
    name: str = Field("", description="The tool that a call is to.")
    namespace: str = Field("", description="The namespace of that tool, if any.")
    arguments: str | dict[str, Any] = Field(
        "{}", description="Of a function_call: an object, or its text."
    )
    input: str = Field("", description="Of a custom_tool_call.")
    output: Content = Field("", description="What a tool returned.")
    tools: Items[ResponseTool] = Field(
        [], max_length=bounds.TOOLS, description="Tools that join the request's own."
    )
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

    input: str | Annotated[Items[Item], Field(max_length=MAX_ITEMS)] = Field(
        [], description="A user's message, or the items so far."
    )
    instructions: str | None = Field(
        None, description="The system prompt. It is not inherited from a previous response."
    )
    previous_response_id: str | None = Field(None, description="A stored response to go on from.")
    store: bool = Field(True, description="Keep the response, in memory.")
    max_output_tokens: Integer | None = Field(
        None, ge=1, description="A ceiling: it may exceed the context."
    )
    tools: Items[ResponseTool] = Field(
        [], max_length=bounds.TOOLS, description="The tools that the model may call."
    )
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice = Field(
        "auto", description="Whether a tool must be called, and which."
    )
    parallel_tool_calls: bool = Field(True, description="Allow several calls in one reply.")
    text: TextConfig = Field(default_factory=TextConfig, description="The format of the reply.")
    reasoning: ReasoningConfig = Field(
        default_factory=ReasoningConfig, description="How much to reason, and how it is returned."
    )
    include: Items[str] = Field(
        [], description="`reasoning.encrypted_content` or `message.output_text.logprobs`."
    )
    top_logprobs: Integer = Field(0, ge=0, description="Alternatives to report for each token.")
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
