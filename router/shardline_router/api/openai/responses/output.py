"""How each kind of part is spelled as an output item and as events."""

from dataclasses import dataclass

from shardline_router.api.openai.responses.tools import TOOL_SEARCH, OfferedTool
from shardline_router.api.turn_reply import Part
from shardline_router.chat.conversation import Json


@dataclass(frozen=True)
class ItemKind:
    type: str
    id_prefix: str
    field: str  # that holds the text, in the item or its content and in the `.done` event
    events: str | None  # the stem of its `.delta` and `.done` events
    content_type: str | None = None  # of its one content part, if it has one


_KINDS = {
    "text": ItemKind("message", "msg", "text", "response.output_text", "output_text"),
    "reasoning": ItemKind("reasoning", "rs", "text", "response.reasoning_text", "reasoning_text"),
    "function": ItemKind("function_call", "fc", "arguments", "response.function_call_arguments"),
    "custom": ItemKind("custom_tool_call", "ctc", "input", "response.custom_tool_call_input"),
    TOOL_SEARCH: ItemKind("tool_search_call", "tsc", "arguments", None),
}


class OutputItem:
    def __init__(self, part: Part, tool: OfferedTool | None) -> None:
        self.kind = _KINDS[tool.declared.type if tool else part.kind]
        self.id = f"{self.kind.id_prefix}_{part.key}"
        self.logprobs: list[Json] = []
        self.place: Json = {"item_id": self.id, "output_index": part.index}  # for its events
        if self.kind.content_type:
            self.place["content_index"] = 0
        self._part = part
        self._tool = tool

    def content(self) -> Json:
        content: Json = {"type": self.kind.content_type, "text": self._part.text}
        if self._part.kind == "text":
            content |= {"annotations": [], "logprobs": self.logprobs}
        return content

    def to_json(self, status: str) -> Json:
        item: Json = {"id": self.id, "type": self.kind.type, "status": status}
        if self._tool:
            return item | self._call(self._tool)
        item["content"] = [] if status == "in_progress" else [self.content()]
        if self._part.kind == "text":
            return item | {"role": "assistant"}
        return item | {"summary": []}

    def _call(self, tool: OfferedTool) -> Json:
        call: Json = {"call_id": f"call_{self._part.key}"}
        if tool.declared.type == TOOL_SEARCH:
            return call | {"execution": "client", "arguments": self._part.arguments}
        if tool.namespace:
            call["namespace"] = tool.namespace.name
        return call | {"name": tool.declared.name, self.kind.field: self._part.text}
