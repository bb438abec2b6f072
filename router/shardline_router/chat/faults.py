"""Finds the tools that keep a reply's grammar from compiling."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from shardline_router.chat.arguments import Arguments
from shardline_router.chat.conversation import CustomTool, FunctionTool, Json, Tool
from shardline_router.chat.custom_input import as_lark
from shardline_router.chat.forms import Pairs
from shardline_router.chat.lark import Rules
from shardline_router.chat.parameters import Parameters
from shardline_router.errors import InvalidRequest
from shardline_router.text.grammar import json_rule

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
        raise _refusal(tool, f" at {_place(tool.parameters, compile)}", reason)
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


def _place(root: Json, compile: Compile) -> str:
    """The path of the innermost schema that fails by itself."""
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}

    def fails(node: Json) -> bool:
        return _fault(lambda: f"start: {json_rule(definitions | node)}", compile) is not None

    path, node = "parameters", root
    while inner := next(((step, n) for step, n in _children(node) if fails(n)), None):
        path, node = path + inner[0], inner[1]
    return path


def _children(node: Json) -> Iterator[tuple[str, Json]]:
    children = [(f".{keyword}", node.get(keyword)) for keyword in ("items", "additionalProperties")]
    for keyword in ("$defs", "definitions", "properties", "anyOf", "oneOf", "allOf", "prefixItems"):
        inner = node.get(keyword)
        if isinstance(inner, dict):
            children += [(f".{keyword}.{key}", child) for key, child in inner.items()]
        elif isinstance(inner, list):
            children += [(f".{keyword}[{place}]", child) for place, child in enumerate(inner)]
    return ((step, child) for step, child in children if isinstance(child, dict))
