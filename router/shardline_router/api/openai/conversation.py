"""From OpenAI's messages and tools to the text of a prompt."""

from contextlib import suppress
from typing import Any

from shardline_router.api.context import Context
from shardline_router.api.openai.common import Json
from shardline_router.api.openai.schema import ChatBody, Function, Message, PastCall
from shardline_router.chat.tools import Offer
from shardline_router.errors import InvalidRequest
from shardline_router.http.body import given, parse_json


def chat_prompt(body: ChatBody, context: Context) -> str:
    if body.functions:
        raise InvalidRequest("`functions` is not supported: send `tools`", "functions")
    for name in ("function_call", "audio", "web_search_options"):
        if getattr(body, name) is not None:
            raise InvalidRequest(f"`{name}` is not supported", name)
    messages = [_message(message, place) for place, message in enumerate(body.messages)]
    messages, tools = context.codec.tools.present(messages, offered_tools(body), body.tool_prompt)
    return context.codec.template.render(
        messages,
        tools=tools,
        add_generation_prompt=body.add_generation_prompt and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
        variables=body.chat_template_kwargs,
    )


def offered_tools(body: ChatBody) -> Offer | None:
    """The calls that the reply may make. None if it may make none."""
    functions = {tool.function.name: _function(tool.function) for tool in body.tools}
    if len(functions) < len(body.tools):
        raise InvalidRequest("`tools` has two functions with one name", "tools")
    choice = body.tool_choice
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise InvalidRequest("`tool_choice` needs `tools`", "tool_choice")
    if choice in ("auto", "required"):
        return Offer(tuple(functions.values()), choice == "required", body.parallel_tool_calls)
    name = choice if isinstance(choice, str) else choice.function.name
    if name not in functions:
        rule = "must be auto, none, required or one of `tools`"
        raise InvalidRequest(f"`tool_choice` {rule}. {given(name)}", "tool_choice")
    return Offer((functions[name],), required=True, parallel=False)


def _function(function: Function) -> Json:
    parameters = function.parameters or function.arguments or {"type": "object", "properties": {}}
    if parameters.get("type", "object") != "object":
        raise InvalidRequest(
            f"`tools`: the parameters of {function.name} must be an object", "tools"
        )
    return {
        "name": function.name,
        "description": function.description or "",
        "parameters": parameters,
        **({"strict": True} if function.strict else {}),
    }


def _message(message: Message, place: int) -> Json:
    content = message.content
    if content is None and message.role != "assistant":
        raise InvalidRequest(
            f"`messages[{place}].content` is required", f"messages[{place}].content"
        )
    if isinstance(content, list):
        for number, part in enumerate(content):
            if part.model_fields_set.isdisjoint({"text", "refusal"}):
                param = f"messages[{place}].content[{number}].text"
                raise InvalidRequest(f"`{param}` is required", param)
        content = "".join(part.text + part.refusal for part in content)
    turn: Json = {
        "role": "system" if message.role == "developer" else message.role,
        "content": content or "",
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": [_past_call(call) for call in message.tool_calls] or None,
        "tool_call_id": message.tool_call_id,
    }
    return {key: value for key, value in turn.items() if value is not None}


def _past_call(call: PastCall) -> Json:
    """Templates expect the arguments as an object. Ones that were cut short stay text."""
    arguments: Any = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = parse_json(arguments.encode())
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": str(call.id), "type": "function", "function": function}
