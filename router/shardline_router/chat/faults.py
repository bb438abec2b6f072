"""Finds the tools that keep a reply's grammar from compiling."""

from collections.abc import Callable
from dataclasses import replace

from shardline_router.chat.arguments import Arguments
from shardline_router.chat.conversation import CustomTool, FunctionTool, Tool
from shardline_router.chat.custom_input import as_lark
from shardline_router.chat.forms import Pairs
from shardline_router.chat.lark import Rules
from shardline_router.chat.parameters import Parameters
from shardline_router.errors import InvalidRequest
from shardline_router.text.schema_faults import find_fault

Compile = Callable[[str, str], object]  # Lark, and the field to blame. Raises InvalidRequest


def check_custom(tool: CustomTool, compile: Compile) -> None:
    """By itself, so that no part of it can pass for a part of the reply's grammar."""
    if reason := _fault(lambda: as_lark(tool), compile):
        raise _refusal(tool, "", reason)


def loosenings(tools: list[Tool], pairs: Pairs | None, compile: Compile) -> list[list[Tool]]:
    """Ever simpler versions of tools that do not compile. Raises InvalidRequest for a strict one.

    First only those at fault are simplified. Then all are, since together they may be too large.
    """
    return [
        [_enforceable(tool, pairs, compile) for tool in tools],
        [_outline(tool) for tool in tools],
        [_outline(tool, keeps_arguments=False) for tool in tools],
    ]


def _enforceable(tool: Tool, pairs: Pairs | None, compile: Compile) -> Tool:
    rules = Rules()
    reason = _fault(lambda: rules.text(Arguments(rules, tool, pairs).rule() or '"."'), compile)
    if reason and isinstance(tool, CustomTool):
        raise _refusal(tool, "", reason)
    if reason and isinstance(tool, FunctionTool) and tool.strict:
        place, reason = find_fault(tool.parameters) or ("", reason)
        raise _refusal(tool, place and f" at `{place}`", reason)
    return _outline(tool) if reason else tool


def _outline(tool: Tool, keeps_arguments: bool = True) -> Tool:
    """With only the names and the types of its arguments, unless it is strict."""
    if isinstance(tool, CustomTool) or tool.strict:
        return tool
    schema = Parameters(tool)
    top = schema.top()
    properties = top.get("properties")
    if not (keeps_arguments and properties and isinstance(properties, dict)):
        return replace(tool, parameters={})
    kept = {key: {"type": sorted(schema.types(node))} for key, node in properties.items()}
    return replace(tool, parameters={"properties": kept, "required": top.get("required", [])})


def _fault(lark: Callable[[], str], compile: Compile) -> str | None:
    try:
        compile(lark(), "tools")
    except (InvalidRequest, ValueError) as error:
        return str(error).removeprefix("`tools` cannot be enforced: ")
    return None


def _refusal(tool: Tool, place: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"`tools`: {tool.name} cannot be enforced{place}: {reason}", "tools")
