"""From Anthropic's messages to a conversation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from shardline_router.api.anthropic.schema import (
    Block,
    CountTokensBody,
    DocumentSource,
    ResultBlock,
    TextBlock,
)
from shardline_router.api.context import refuse_if
from shardline_router.api.turn_body import assistant_turn, decode_reasoning
from shardline_router.chat.conversation import Conversation, Json, image_part, joined, past_call
from shardline_router.errors import InvalidRequest
from shardline_router.http.body import given

# Claude Code's first system block. It is meant for Anthropic's servers and not for the model,
# and it changes between requests, so no prefix after it could be cached.
_BILLING = "x-anthropic-billing-header:"

Placed = tuple[str, Block]  # with its place in the body


def to_conversation(body: CountTokensBody) -> Conversation:
    messages = list(_messages(body))
    is_prefilled = False
    if messages and messages[-1] == assistant_turn([], [], []):
        messages.pop()
    elif messages:
        last = messages[-1]
        is_prefilled = last["role"] == "assistant" and last["content"] and "tool_calls" not in last
    refuse_if(not messages, "messages", "cannot be empty")
    chat, choice = body.options.conversation(messages), body.tool_choice
    requires_call = choice.type in ("any", "tool")
    rule = "cannot end with an assistant's text if an output format or a tool call is required"
    refuse_if(is_prefilled and (chat.format or requires_call), "messages", rule)
    takes_one_call = choice.disable_parallel_tool_use or choice.type == "tool"
    budget = body.thinking.budget_tokens if body.thinking else None
    return replace(
        chat,
        tools=[] if choice.type == "none" else [tool.to_tool() for tool in body.tools],
        allowed_tools=frozenset({choice.name}) if choice.type == "tool" else None,
        requires_call=requires_call,
        parallel_calls=chat.parallel_calls and not takes_one_call,
        reasoning_effort=_effort(body, chat),
        thinking_budget=chat.thinking_budget if budget is None else budget,
        separates_reasoning=chat.separates_reasoning is not False,
        continue_final_message=chat.continue_final_message or bool(is_prefilled),
    )


def _effort(body: CountTokensBody, chat: Conversation) -> str | None:
    """Thinking is off unless it is asked for: programs read `content[0].text`."""
    effort = body.output_config.effort or chat.reasoning_effort
    if body.thinking:
        return "none" if body.thinking.type == "disabled" else effort or "medium"
    return effort or (None if body.options.chat_template_kwargs else "none")


def _messages(body: CountTokensBody) -> Iterator[Json]:
    system = [body.system] if isinstance(body.system, str) else [b.text for b in body.system]
    if system and system[0].startswith(_BILLING):
        system[0] = system[0].partition("\n")[2]
    if text := joined(system):
        yield {"role": "system", "content": text}
    # Neighbours of one role are one turn.
    for role, run in groupby(enumerate(body.messages), lambda pair: pair[1].role):
        blocks = [
            (f"messages[{place}].content[{number}]", block)
            for place, message in run
            for number, block in enumerate(_blocks(message.content))
        ]
        if role == "assistant":
            yield _assistant(blocks)
        else:
            yield from _results_and_text(role, blocks)


def _blocks(content: str | list[Block]) -> list[Block]:
    return [Block(type="text", text=content)] if isinstance(content, str) else content


def _assistant(blocks: Sequence[Placed]) -> Json:
    texts, thoughts, calls = [], [], []
    for place, block in blocks:
        if block.type == "tool_use":
            calls.append(past_call(block.id, block.name, block.input))
        elif block.type == "thinking":
            thoughts.append(block.thinking or decode_reasoning(block.signature))
        elif block.type != "redacted_thinking":  # which only Anthropic can read
            texts.append(_text(block, place))
    return assistant_turn(texts, thoughts, calls)


def _results_and_text(role: str, blocks: Sequence[Placed]) -> Iterator[Json]:
    texts = []
    for place, block in blocks:
        if block.type == "tool_result":
            result = ("Error: " if block.is_error else "") + _content(block.content, place)
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
        else:
            texts.append(_text(block, place))
    if texts or not blocks:
        yield {"role": role, "content": joined(texts)}


def _content(content: str | Sequence[ResultBlock | TextBlock], place: str) -> str:
    if isinstance(content, str):
        return content
    return joined([_text(block, f"{place}.content[{n}]") for n, block in enumerate(content)])


def _text(block: ResultBlock | TextBlock, place: str) -> str:
    match block:
        case TextBlock() | ResultBlock(type="text"):
            return block.text
        case ResultBlock(type="image", source=DocumentSource(type="base64", data=data)):
            return image_part(f"data:;base64,{data}")
        case ResultBlock(type="image", source=DocumentSource(type="url", url=url)):
            return image_part(url)
        case ResultBlock(type="tool_reference"):  # every tool is shown from the start
            return f"The tool {block.tool_name} is available."
        case ResultBlock(type="search_result", source=str(source)):
            return joined([block.title, source, _content(block.content, place)])
        case ResultBlock(type="document", source=DocumentSource() as source):
            rule = f"must be text or content: files cannot be read. {given(source.type)}"
            refuse_if(source.type not in ("text", "content"), f"{place}.source.type", rule)
            return joined(
                [block.title, block.context, source.data, _content(source.content, place)]
            )
    message = f"`{place}` is of a type that is not supported here. {given(block.type)}"
    raise InvalidRequest(message, f"{place}.type")
