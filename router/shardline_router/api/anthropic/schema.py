"""Anthropic's request bodies."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from shardline_router.api.turn_body import Needs, TurnBody, Typed
from shardline_router.chat.conversation import Effort, FunctionTool, Json
from shardline_router.http import bounds
from shardline_router.http.body import Fields, Integer, Items, StopString


class TextBlock(Fields):
    type: Literal["text"] = Field("text", description="Only text may stand here.")
    text: str = Field(description="What the model reads.")


class DocumentSource(Fields):
    type: str = Field(description="A document's `text` or `content`; an image's `base64` or `url`.")
    data: str = Field("", description="The document's text, or the image's file in base64.")
    url: str = Field("", description="Of an image, on a host of --image-hosts.")
    content: str | Items[TextBlock] = Field(
        "", description="The document, if the type is `content`."
    )


class ResultBlock(Typed):
    """A block that may stand in a tool's result."""

    needs: ClassVar[Needs] = {
        "text": ("text",),
        "document": ("source",),
        "image": ("source",),
        "search_result": ("source", "content"),
        "tool_reference": ("tool_name",),
    }
    type: str = Field(description="text, image, document, search_result or tool_reference.")
    text: str = Field(default="", description="Of a text block.")
    title: str = Field(default="", description="Of a document or a search_result.")
    context: str = Field(default="", description="Of a document: read after its title.")
    source: str | DocumentSource = Field(
        default="", description="An image, a document's text, or where a search_result is from."
    )
    content: "str | Items[ResultBlock]" = Field(
        default="", description="Of a search_result or a tool_result."
    )
    tool_name: str = Field(default="", description="The tool that a tool_reference names.")


class Block(ResultBlock):
    needs: ClassVar[Needs] = {
        **ResultBlock.needs,
        "thinking": ("thinking",),
        "tool_use": ("id", "name", "input"),
        "tool_result": ("tool_use_id",),
    }
    type: str = Field(description="Also thinking, redacted_thinking, tool_use or tool_result.")
    thinking: str = Field(default="", description="An assistant's earlier reasoning.")
    signature: str = Field(
        default="", description="From a reply. Stands in for an empty `thinking`."
    )
    id: str = Field(default="", description="Of a tool_use: its result repeats it.")
    name: str = Field(default="", description="The tool that a tool_use called.")
    input: dict[str, Any] = Field(default={}, description="The arguments of a tool_use.")
    tool_use_id: str = Field(default="", description="The call that a tool_result answers.")
    is_error: bool = Field(default=False, description="Tells the model that the tool failed.")


class BlockMessage(Fields):
    role: Literal["user", "assistant", "system"] = Field(
        description="Who speaks. Neighbours of one role are one turn."
    )
    content: str | Annotated[Items[Block], Field(max_length=bounds.CONTENT_PARTS)] = Field(
        description="A text, or a list of blocks."
    )


class ClientTool(Typed):
    needs: ClassVar[Needs] = {"custom": ("name", "input_schema")}
    type: Literal["custom"] = Field("custom", description="Anthropic's own tools are refused.")
    name: str = Field(
        "", pattern=r"^[A-Za-z0-9_.:-]{1,128}$", description="The name that the model calls it by."
    )
    description: str = Field("", description="Tells the model what the tool does.")
    input_schema: dict[str, Any] = Field({}, description="The JSON Schema of its arguments.")
    input_examples: Items[dict[str, Any]] = Field([], description="Added to the description.")
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")

    def to_tool(self) -> FunctionTool:
        examples = (json.dumps(example, ensure_ascii=False) for example in self.input_examples)
        description = "\nExample input: ".join([self.description, *examples])
        return FunctionTool(self.name, description, self.input_schema, self.strict)


class ToolUseChoice(Typed):
    needs: ClassVar[Needs] = {"tool": ("name",)}
    type: Literal["auto", "any", "tool", "none"] = Field(
        "auto", description="`any` requires a call, and `tool` one to `name`."
    )
    name: str = Field("", description="The tool that must be called.")
    disable_parallel_tool_use: bool = Field(False, description="Allow at most one call in a reply.")


class Thinking(Typed):
    needs: ClassVar[Needs] = {"enabled": ("budget_tokens",)}
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = Field(
        description="Any but `disabled` lets the model reason."
    )
    budget_tokens: Integer | None = Field(None, ge=0, description="The most tokens of reasoning.")
    display: str = Field("summarized", description="`omitted` leaves only the signature.")


class SchemaFormat(Fields):
    type: Literal["json_schema"] = Field(description="The one kind of format.")
    definition: dict[str, Any] = Field(
        alias="schema", description="The JSON Schema that the output must match."
    )


class OutputConfig(Fields):
    effort: Effort | None = Field(default=None, description="How much to reason, for the template.")
    format: SchemaFormat | None = Field(
        default=None, description="Hold the output to a JSON Schema."
    )


class CountTokensBody(TurnBody):
    unsupported: ClassVar = ("container", "mcp_servers", "thread", "resumption")

    messages: Items[BlockMessage] = Field(
        min_length=1,
        max_length=bounds.MESSAGES,
        description="The conversation. A last assistant's text is continued.",
    )
    system: str | Annotated[Items[TextBlock], Field(max_length=bounds.CONTENT_PARTS)] = Field(
        "", description="The system prompt."
    )
    tools: Items[ClientTool] = Field(
        [], max_length=bounds.TOOLS, description="The tools that the model may call."
    )
    tool_choice: ToolUseChoice = Field(
        default_factory=lambda: ToolUseChoice.model_validate({}),
        description="Whether a tool must be called, and which.",
    )
    thinking: Thinking | None = Field(
        None, description="Whether the model reasons. Default: disabled."
    )
    output_config: OutputConfig = Field(
        default_factory=OutputConfig, description="The effort and the format of the reply."
    )
    output_format: SchemaFormat | None = Field(None, description="Now `output_config.format`.")

    def chat_fields(self) -> Json:
        if not (form := self.output_config.format or self.output_format):
            return {}
        schema = {"schema": form.definition, "strict": True}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}

    @property
    def has_grammar(self) -> bool:
        return self.options.has_grammar or bool(self.tools)


class MessagesBody(CountTokensBody):
    max_tokens: Integer = Field(ge=1, description="A ceiling: it may exceed the context.")
    stop_sequences: Items[StopString] = Field(
        [], description="Texts that end the output. The match is left out."
    )
    top_k: Integer | None = Field(None, ge=0, description="Sample from this many tokens. 0 is off.")

    def chat_fields(self) -> Json:
        stops = {"stop": self.stop_sequences} if self.stop_sequences else {}
        return super().chat_fields() | stops | {"top_k": self.top_k}
