"""Anthropic's request bodies."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from shardline_router.api.turn_body import Needs, TurnBody, Typed
from shardline_router.chat.conversation import Effort, FunctionTool, Json
from shardline_router.http import bounds
from shardline_router.http.body import Fields, Integer, Items, StopString


class TextBlock(Fields):
    type: Literal["text"] = "text"
    text: str


class DocumentSource(Fields):
    type: str = Field(description="`text` or `content`. Files and images are refused.")
    data: str = ""
    content: str | Items[TextBlock] = ""


class ResultBlock(Typed):
    """A block that may stand in a tool's result."""

    needs: ClassVar[Needs] = {
        "text": ("text",),
        "document": ("source",),
        "search_result": ("source", "content"),
        "tool_reference": ("tool_name",),
    }
    type: str = Field(description="text, document, search_result or tool_reference.")
    text: str = ""
    title: str = ""
    context: str = ""
    source: str | DocumentSource = ""
    content: "str | Items[ResultBlock]" = ""
    tool_name: str = ""


class Block(ResultBlock):
    needs: ClassVar[Needs] = {
        **ResultBlock.needs,
        "thinking": ("thinking",),
        "tool_use": ("id", "name", "input"),
        "tool_result": ("tool_use_id",),
    }
    type: str = Field(description="Also thinking, redacted_thinking, tool_use or tool_result.")
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default={})
    tool_use_id: str = ""
    is_error: bool = False


class BlockMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[Items[Block], Field(max_length=bounds.CONTENT_PARTS)]


class ClientTool(Typed):
    needs: ClassVar[Needs] = {"custom": ("name", "input_schema")}
    type: Literal["custom"] = Field("custom", description="Anthropic's own tools are refused.")
    name: str = Field("", pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str = ""
    input_schema: dict[str, Any] = Field({})
    input_examples: Items[dict[str, Any]] = Field([], description="Added to the description.")
    strict: bool = Field(False, description="Refuse a schema that cannot be enforced in full.")

    def to_tool(self) -> FunctionTool:
        examples = (json.dumps(example, ensure_ascii=False) for example in self.input_examples)
        description = "\nExample input: ".join([self.description, *examples])
        return FunctionTool(self.name, description, self.input_schema, self.strict)


class ToolUseChoice(Typed):
    needs: ClassVar[Needs] = {"tool": ("name",)}
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Typed):
    needs: ClassVar[Needs] = {"enabled": ("budget_tokens",)}
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Integer | None = Field(None, ge=0)
    display: str = Field("summarized", description="`omitted` leaves only the signature.")


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: SchemaFormat | None = None


class CountTokensBody(TurnBody):
    unsupported: ClassVar = ("container", "mcp_servers", "thread", "resumption")

    messages: Items[BlockMessage] = Field(min_length=1, max_length=bounds.MESSAGES)
    system: str | Annotated[Items[TextBlock], Field(max_length=bounds.CONTENT_PARTS)] = ""
    tools: Items[ClientTool] = Field([], max_length=bounds.TOOLS)
    tool_choice: ToolUseChoice = Field(default_factory=lambda: ToolUseChoice.model_validate({}))
    thinking: Thinking | None = Field(None, description="Default: disabled.")
    output_config: OutputConfig = Field(default_factory=OutputConfig)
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
    stop_sequences: Items[StopString] = Field([])
    top_k: Integer | None = Field(None, ge=0)

    def chat_fields(self) -> Json:
        stops = {"stop": self.stop_sequences} if self.stop_sequences else {}
        return super().chat_fields() | stops | {"top_k": self.top_k}
