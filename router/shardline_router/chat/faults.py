"""Finds the tools that keep a reply's grammar from compiling."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from shardline_router.chat.arguments import Arguments
from shardline_router.chat.conversation import CustomTool, FunctionTool, Json, Tool
from shardline_router.chat.custom_input import as_lark
from shardline_router.chat.forms import Pairs
from shardline_router.chat.lark import Rules
from shardline_router.errors import InvalidRequest
from shardline_router.text.grammar import json_rule

Compile = Callable[[str, str], object]  # Lark, and the field to blame. Raises InvalidRequest


def check_custom(tool: CustomTool, compile: Compile) -> None:
    """By itself, so that no part of it can pass for a part of the reply's grammar."""
    if reason := _fault(lambda: as_lark(tool), compile):
        raise _refusal(tool, "", reason)


def enforceable(tool: Tool, pairs: Pairs | None, compile: Compile) -> Tool:
    """The tool, or as much of it as compiles. Raises InvalidRequest for a strict one."""

    def fault(tool: Tool) -> str | None:
        rules = Rules()
        return _fault(lambda: rules.text(Arguments(rules, tool, pairs).rule() or '"."'), compile)

    if not (reason := fault(tool)):
        return tool
    if isinstance(tool, CustomTool):
        raise _refusal(tool, "", reason)
    if tool.strict:
        raise _refusal(tool, f" at {_place(tool.parameters, compile)}", reason)
    simpler = outline(tool)
    return replace(tool, parameters={}) if fault(simpler) else simpler


def outline(tool: FunctionTool) -> FunctionTool:
    """With only the names and the types of its arguments."""
    properties = tool.parameters.get("properties")
    kept = {
        key: {"type": node["type"]} if isinstance(node, dict) and "type" in node else {}
        for key, node in (properties.items() if isinstance(properties, dict) else ())
    }
    schema = {"properties": kept, "required": tool.parameters.get("required", [])}
    return replace(tool, parameters=schema if kept else {})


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
