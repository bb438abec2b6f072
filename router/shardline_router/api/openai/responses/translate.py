"""From a request's items to a conversation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from shardline_router.api.context import refuse_if
from shardline_router.api.openai.responses.schema import Content, Item, ResponseBody
from shardline_router.api.openai.responses.tools import (
    TOOL_SEARCH,
    OfferedTool,
    flat_name,
    offered_tools,
)
from shardline_router.api.turn_body import assistant_turn, decode_reasoning
from shardline_router.chat.conversation import (
    Conversation,
    Json,
    image_part,
    joined,
    past_call,
    past_custom_call,
)

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_SETTINGS = ("additional_tools", "configuration_update")


def to_conversation(
    body: ResponseBody, items: Sequence[Item], tools: Mapping[str, OfferedTool]
) -> Conversation:
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    messages = [*system, *_messages(item for item in items if item.type not in _SETTINGS)]
    refuse_if(not messages, "input", "is required")
    chat = body.options.conversation(messages)
    efforts = [chat.reasoning_effort, body.reasoning.effort]
    efforts += [item.reasoning.effort for item in items if item.reasoning]
    allowed, mode = _choice(body)
    return replace(
        chat,
        tools=[] if mode == "none" else [tool.to_tool() for tool in tools.values()],
        allowed_tools=allowed,
        requires_call=mode in ("required", "named"),
        parallel_calls=body.parallel_tool_calls and mode != "named",
        reasoning_effort=next(filter(None, reversed(efforts)), None),
        separates_reasoning=chat.separates_reasoning is not False,
    )


def _choice(body: ResponseBody) -> tuple[frozenset[str] | None, str]:
    choice = body.tool_choice
    if isinstance(choice, str):
        return None, choice
    if choice.type == "allowed_tools":
        return frozenset(flat_name(tool.namespace, tool.name) for tool in choice.tools), choice.mode
    return frozenset({flat_name(choice.namespace, choice.name)}), "named"


def _messages(items: Iterable[Item]) -> Iterator[Json]:
    for is_assistants, run in groupby(items, _is_assistants):
        if is_assistants:
            yield _assistant(list(run))
        else:
            yield from map(_message, run)


def _is_assistants(item: Item) -> bool:
    return item.type in ("reasoning", *_CALLS) or item.role == "assistant"


def _assistant(items: Sequence[Item]) -> Json:
    return assistant_turn(
        [_text(item.content) for item in items if item.type == "message"],
        [_reasoning(item) for item in items if item.type == "reasoning"],
        [_call(item) for item in items if item.type in _CALLS],
    )


def _reasoning(item: Item) -> str:
    return _text(item.content) or decode_reasoning(item.encrypted_content) or _text(item.summary)


def _call(item: Item) -> Json:
    name = TOOL_SEARCH if item.type == "tool_search_call" else flat_name(item.namespace, item.name)
    if item.type == "custom_tool_call":
        return past_custom_call(item.call_id, name, item.input)
    return past_call(item.call_id, name, item.arguments)


def _message(item: Item) -> Json:
    if item.type == "message":
        role = "system" if item.role == "developer" else item.role
        return {"role": role, "content": _text(item.content)}
    result = _text(item.output)
    if item.type == "tool_search_output":  # the tools themselves join the request's
        result = f"Tools found: {', '.join(offered_tools([], [item])) or 'none'}"
    return {"role": "tool", "tool_call_id": item.call_id, "content": result}


def _text(content: Content) -> str:
    if isinstance(content, str):
        return content
    return joined(
        [
            image_part(p.image_url) if p.type == "input_image" else p.text + p.refusal
            for p in content
        ]
    )
