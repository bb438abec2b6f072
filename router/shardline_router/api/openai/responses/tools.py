"""A request's tools as one flat list, and the way back from a call to its tool."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardline_router.api.context import check_limit, refuse_if
from shardline_router.api.openai.responses.schema import Item, ResponseTool
from shardline_router.chat.conversation import CustomTool, FunctionTool, Tool, joined
from shardline_router.errors import InvalidRequest
from shardline_router.http import bounds
from shardline_router.http.body import given

TOOL_SEARCH = "tool_search"


def flat_name(namespace: str, name: str) -> str:
    """What the model calls a tool. `functions` is the default namespace."""
    return name if namespace in ("", "functions") else f"{namespace}__{name}"


@dataclass(frozen=True)
class OfferedTool:
    declared: ResponseTool
    namespace: ResponseTool | None = None

    def to_tool(self) -> Tool:
        tool, space = self.declared, self.namespace
        name = flat_name(space.name if space else "", tool.name or TOOL_SEARCH)
        description = joined([space.description if space else "", tool.description])
        if tool.type != "custom":
            schema = tool.parameters or {"type": "object", "properties": {}}
            return FunctionTool(name, description, schema, tool.strict)
        if tool.format and tool.format.type == "grammar":
            return CustomTool(name, description, tool.format.syntax, tool.format.definition)
        return CustomTool(name, description)


def without_idle_search(tools: Sequence[ResponseTool]) -> list[ResponseTool]:
    """Codex adds web search, with this field, to every request's tools. It works without."""
    kept = [t for t in tools if t.type != "web_search" or t.external_web_access is None]
    return kept or list(tools)


def offered_tools(tools: Sequence[ResponseTool], items: Sequence[Item]) -> dict[str, OfferedTool]:
    """By flat name. A tool that an item brings replaces an earlier one of its name."""
    declared = list(_flatten(without_idle_search(tools), "tools"))
    offered = {each.to_tool().name: each for each in declared}
    refuse_if(len(offered) < len(declared), "tools", "has two functions with one name")
    for item in items:
        brought = _flatten(without_idle_search(item.tools), "input")
        offered |= {each.to_tool().name: each for each in brought}
    check_limit("tools", len(offered), bounds.TOOLS, "tools, with those in namespaces and items")
    return offered


def _flatten(
    tools: Sequence[ResponseTool], param: str, namespace: ResponseTool | None = None
) -> Iterator[OfferedTool]:
    for tool in tools:
        is_client_search = tool.type == TOOL_SEARCH and tool.execution == "client"
        if tool.type == "namespace" and namespace is None:
            yield from _flatten(tool.tools, param, tool)
        elif tool.type in ("function", "custom") or is_client_search:
            yield OfferedTool(tool, namespace)
        else:
            rule = "may hold only function and custom tools, their namespaces and a client's search"
            message = f"`{param}` {rule}: this server runs no tool itself. {given(tool.type)}"
            raise InvalidRequest(message, param)
