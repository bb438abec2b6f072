"""Rewrites a history so that a template renders all of it. What a template can take stays as is."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile

from shardline_router.chat.conversation import Conversation, Json
from shardline_router.chat.forms import PROMPTED, Form
from shardline_router.chat.template import described

_INTRODUCTION = "You can call these functions:"
_HOW_TO_CALL = 'reply with only JSON: {"name": <function name>, "arguments": <its arguments>}'
_AFTER_RESULTS = "\n\nNow answer in words, using this result, unless you need another function."
_ID_LENGTH = 9  # some templates refuse any other; the rest do not look


@dataclass(frozen=True)
class Abilities:
    """What a template renders, and does not drop."""

    lists_tools: bool = False
    writes_calls: bool = False
    writes_results: bool = False
    several_calls: bool = False  # in one message
    text_with_calls: bool = False
    writes_reasoning: bool = False
    keeps_inline_reasoning: bool = False  # in a message's text
    keeps_reasoning_with_calls: bool = False  # in the text beside calls, at least
    first_system: bool = False
    system_in_any_turn: bool = False  # and not only when a user spoke last
    later_system: bool = False
    lone_system: bool = False  # with no other message
    any_order: bool = True  # of users and assistants
    no_content: str | None = ""  # what it expects beside calls
    named_ids: bool = False  # it writes a call's id, and not its name

    def fallbacks(self) -> Iterator["Abilities"]:
        """These, and then ever fewer, for a template that raises."""
        yield self
        yield (fewer := replace(self, any_order=False))
        yield (fewer := replace(fewer, lists_tools=False))
        yield replace(fewer, writes_calls=False, writes_results=False)


def fitted(chat: Conversation, form: Form, can: Abilities) -> Conversation:
    messages = _place_system(chat, can)
    if form.reasoning and not can.writes_reasoning:
        messages = _reasoning_inline(messages, form, can)
    if form.preamble_header and can.writes_calls and can.writes_reasoning:
        messages = _preambles(messages, form)
    messages = list(_place_calls(messages, form, can))
    if chat.tools:
        messages = _tell(messages, _instruction(chat, form, can))
    if not can.any_order or (chat.tools and can.lists_tools and _opens_with_assistant(messages)):
        messages = _alternating(messages)
    tools = chat.tools if can.lists_tools else ()
    return replace(chat, messages=with_ids(messages, can), tools=tools)


def _together(*texts: str | None) -> str:
    return "\n\n".join(text for text in texts if text)


def _place_system(chat: Conversation, can: Abilities) -> list[Json]:
    """Where a template would lose a system message, the user says it."""
    messages = chat.messages
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = list(messages[len(leading) :])
    if not can.later_system:
        rest = [m | {"role": "user"} if m["role"] == "system" else m for m in rest]
        if len(leading) > 1:
            leading = [{"role": "system", "content": _together(*(m["content"] for m in leading))}]
    user_is_last = bool(rest) and rest[-1]["role"] == "user"
    if not leading or (can.first_system and rest and (can.system_in_any_turn or user_is_last)):
        return leading + rest
    if not rest and can.lone_system and not (chat.tools and can.lists_tools):
        return leading
    if not rest or rest[0]["role"] != "user":
        rest.insert(0, {"role": "user", "content": ""})
    content = _together(*(message["content"] for message in [*leading, rest[0]]))
    return [rest[0] | {"content": content}, *rest[1:]]


def _reasoning_inline(messages: list[Json], form: Form, can: Abilities) -> list[Json]:
    """Only since the last question, as with the templates that write reasoning themselves."""
    assert form.reasoning is not None
    for place in reversed(range(len(messages))):
        message = messages[place]
        if message["role"] == "user":
            break
        beside_calls = can.keeps_reasoning_with_calls and message.get("tool_calls")
        is_kept = can.keeps_inline_reasoning or beside_calls
        if is_kept and (thought := message.get("reasoning_content")):
            thinking = form.reasoning.before + thought + form.reasoning.after
            messages[place] = message | {"content": thinking + message["content"]}
    return messages


def _preambles(messages: list[Json], form: Form) -> list[Json]:
    """With channels, a message of its own would make the text before a call a final answer.

    So it follows the reasoning. Only in the open tool loop: earlier reasoning is dropped.
    """
    assert form.reasoning is not None
    for place in reversed(range(len(messages))):
        message = messages[place]
        if message["role"] == "tool":
            continue
        if not message.get("tool_calls"):
            break
        if text := message["content"]:
            if thought := message.get("reasoning_content"):
                text = thought + form.reasoning.after + form.preamble_header + text
            messages[place] = message | {"content": "", "reasoning_content": text}
    return messages


def _place_calls(messages: Sequence[Json], form: Form, can: Abilities) -> Iterator[Json]:
    """Each message with calls is followed by their results, in the order of the calls."""
    names: dict[object, str] = {}  # of the calls so far, since some clients use one id for all
    place = 0
    while place < len(messages):
        message = messages[place]
        first = place = place + (message["role"] != "tool")
        while place < len(messages) and messages[place]["role"] == "tool":
            place += 1
        results = list(messages[first:place])
        calls = message.get("tool_calls", [])
        names |= {call["id"]: call["function"]["name"] for call in calls}
        answers = [_take(results, call["id"]) if can.writes_results else [] for call in calls]
        if calls and can.writes_calls:
            yield from _own_calls(message, answers, form, can)
        elif message["role"] != "tool":
            yield _calls_in_words(message, form) if calls else message
            yield from (result for answer in answers for result in answer)
        if results:  # they make one turn, since some templates need the roles to alternate
            said = (
                f"{names.get(result.get('tool_call_id'), 'The function')} returned: "
                + result["content"]
                for result in results
            )
            yield {"role": "user", "content": "\n".join(said) + _AFTER_RESULTS}


def _take(results: list[Json], call_id: str) -> list[Json]:
    """Remove the first result that answers a call. One without an id answers any."""
    for place, result in enumerate(results):
        if result.get("tool_call_id", call_id) == call_id:
            return [results.pop(place) | {"tool_call_id": call_id}]
    return []


def _own_calls(
    message: Json, answers: Sequence[list[Json]], form: Form, can: Abilities
) -> Iterator[Json]:
    calls, text = message["tool_calls"], message["content"]
    if form.calls.pairs:
        calls = [_with_object(call) for call in calls]
    if text and not can.text_with_calls:
        yield {"role": "assistant", "content": text}
        text = ""
    size = len(calls) if can.several_calls else 1
    for first in range(0, len(calls), size):
        part = slice(first, first + size)
        yield message | {"content": text or can.no_content, "tool_calls": calls[part]}
        yield from (result for answer in answers[part] for result in answer)
        message, text = {"role": "assistant"}, ""


def _with_object(call: Json) -> Json:
    """Arguments that were cut short are text, which cannot be written as pairs."""
    function = call["function"]
    if isinstance(function["arguments"], dict):
        return call
    return call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}


def _calls_in_words(message: Json, form: Form) -> Json:
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
    written = (PROMPTED if form.calls.pairs else form.calls).write(calls)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{message['content']}\n{written}".strip()}


def _instruction(chat: Conversation, form: Form, can: Abilities) -> str | None:
    if can.lists_tools:
        return chat.tool_prompt
    listing = "\n".join(json.dumps(described(tool), ensure_ascii=False) for tool in chat.tools)
    when = "To answer," if chat.requires_call else "If a function helps to answer,"
    how = _HOW_TO_CALL if form.calls is PROMPTED else f"call it like this:\n{form.calls.example()}"
    return f"{chat.tool_prompt or _INTRODUCTION}\n{listing}\n{when} {how}"


def _tell(messages: list[Json], words: str | None) -> list[Json]:
    """Add words to the last user message, since not every template has a system role."""
    if not words:
        return messages
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        return [*messages, {"role": "user", "content": words}]
    last = messages[users[-1]]
    told = last | {"content": f"{last['content']}\n\n{words}"}
    return [*messages[: users[-1]], told, *messages[users[-1] + 1 :]]


def _opens_with_assistant(messages: Sequence[Json]) -> bool:
    """Some templates list the tools in the first message, taking it for the user's."""
    return next((m["role"] for m in messages if m["role"] != "system"), "") == "assistant"


def _alternating(messages: Sequence[Json]) -> list[Json]:
    """Users and assistants take turns, a user first. Calls and results are part of an answer."""
    turns: list[Json] = []
    expected = "user"
    for (role, has_calls), run in groupby(messages, lambda m: (m["role"], "tool_calls" in m)):
        if role != "system" and role != expected and (role != "tool" or expected == "user"):
            # Numbered, because templates find the last user message by comparing.
            turns.append({"role": expected, "content": "", "number": len(turns)})
            expected = "user" if expected == "assistant" else "assistant"
        group = list(run)
        if has_calls or role in ("system", "tool"):
            turns += group
        else:
            turns.append(group[-1] | {"content": _together(*(m["content"] for m in group))})
            expected = "user" if role == "assistant" else "assistant"
    return turns


def with_ids(messages: Sequence[Json], can: Abilities) -> list[Json]:
    """Give calls, and their results, ids of the kind that the template takes."""
    renamed: list[Json] = []
    waiting: list[tuple[str, str]] = []  # the old and new ids of the latest calls
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = []
            for call in calls:
                named = f"functions.{call['function']['name']}:{count}"
                short = hashlib.sha256(named.encode()).hexdigest()[:_ID_LENGTH]
                waiting.append((call["id"], named if can.named_ids else short))
                count += 1
            calls = [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": calls}
        elif pair := next((p for p in waiting if p[0] == message.get("tool_call_id")), None):
            waiting.remove(pair)
            message = message | {"tool_call_id": pair[1]}
        renamed.append(message)
    return renamed
