"""How each kind of part is spelled as an output item and as events."""

from dataclasses import dataclass

from shardline_router.api.openai.responses.tools import TOOL_SEARCH, OfferedTool
from shardline_router.api.turn_reply import Part
from shardline_router.chat.conversation import Json


@dataclass(frozen=True)
class ItemKind:
    type: str
    id_prefix: str
    events: str | None  # the stem of its `.delta` and `.done` events
    field: str = "text"  # that holds the text, in the item or its part and in the `.done` event
    # A message or reasoning keeps its text in one part, which has events of its own.
    part_type: str | None = None
    part_list: str = "content"
    part_events: str = "content_part"


_KINDS = {
    "text": ItemKind("message", "msg", "output_text", part_type="output_text"),
    "reasoning": ItemKind("reasoning", "rs", "reasoning_text", part_type="reasoning_text"),
    "function": ItemKind("function_call", "fc", "function_call_arguments", "arguments"),
    "custom": ItemKind("custom_tool_call", "ctc", "custom_tool_call_input", "input"),
    TOOL_SEARCH: ItemKind("tool_search_call", "tsc", None),
}
_SUMMARY = ItemKind(
    "reasoning",
    "rs",
    "reasoning_summary_text",
    part_type="summary_text",
    part_list="summary",
    part_events="reasoning_summary_part",
)


class OutputItem:
    def __init__(self, part: Part, tool: OfferedTool | None, wants_summary: bool) -> None:
        is_summary = wants_summary and part.kind == "reasoning"
        self.kind = _SUMMARY if is_summary else _KINDS[tool.declared.type if tool else part.kind]
        self.id = f"{self.kind.id_prefix}_{part.key}"
        self.logprobs: list[Json] = []
        self.place: Json = {"item_id": self.id, "output_index": part.index}  # for its events
        if self.kind.part_type:
            self.place[f"{self.kind.part_list}_index"] = 0
        self._part = part
        self._tool = tool

    def content(self) -> Json:
        content: Json = {"type": self.kind.part_type, "text": self._part.text}
        if self._part.kind == "text":
            content |= {"annotations": [], "logprobs": self.logprobs}
        return content

    def to_json(self, status: str) -> Json:
        item: Json = {"id": self.id, "type": self.kind.type, "status": status}
        if self._tool:
            return item | self._call(self._tool)
        if self._part.kind == "text":
            item["role"] = "assistant"
        else:
            item["summary"] = []
        return item | {self.kind.part_list: [] if status == "in_progress" else [self.content()]}

    def _call(self, tool: OfferedTool) -> Json:
        call: Json = {"call_id": f"call_{self._part.key}"}
        if tool.declared.type == TOOL_SEARCH:
            return call | {"execution": "client", "arguments": self._part.arguments}
        if tool.namespace:
            call["namespace"] = tool.namespace.name
        return call | {"name": tool.declared.name, self.kind.field: self._part.text}
