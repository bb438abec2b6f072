"""One model's way to chat: a conversation's prompt, and the grammar and reader of its reply.

A template that writes calls in a known format is given the tools. Any other model is told about
them in words, and calls in plain JSON.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from tokenizers import Tokenizer

from shardline_router.chat.conversation import Conversation, FunctionTool, Json, Tool
from shardline_router.chat.reader import ReplyReader
from shardline_router.chat.template import ChatTemplate, described
from shardline_router.chat.tool_calls import KNOWN_FORMATS, PLAIN, CallFormat, CallReader
from shardline_router.errors import TemplateError
from shardline_router.text.grammar import Grammars, json_rule

_INTRODUCTION = "You can call these functions:"
_HOW_TO_CALL = 'reply with only JSON: {"name": <function name>, "arguments": <its arguments>}'
_AFTER_RESULTS = "\n\nNow answer in words, using this result, unless you need another function."
_MISTRAL_ID_LENGTH = 9  # its template refuses any other; the rest do not look


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, grammars: Grammars) -> None:
        self._template = template
        self._native = _native_format(template)
        self._format = self._native or PLAIN
        added = tokenizer.get_added_tokens_decoder()
        controls = {id: token for id, token in added.items() if grammars.is_control_token(id)}
        self._control_ids = {token.content: id for id, token in controls.items()}
        marker_id = self._control_ids.get(self._format.marker)
        self.has_special_marker = marker_id is not None and controls[marker_id].special
        # Tags such as <think>, which belong to prose although no regex matches them.
        self._prose_ids = [
            id for id, token in controls.items() if not token.special and id != marker_id
        ]

    def prompt(self, chat: Conversation) -> str:
        if self._native is None:
            messages = _in_words(_tell(chat.messages, _instruction(chat) if chat.tools else None))
            return self._template.render(replace(chat, messages=messages, tools=()))
        messages = _with_short_ids(_tell(chat.messages, chat.tool_prompt if chat.tools else None))
        return self._template.render(replace(chat, messages=messages))

    def reader(self, chat: Conversation, allows_prose: bool) -> ReplyReader:
        """Turns one reply into events. Without tools a reply is all text, and needs no reader."""
        names = [tool.name for tool in chat.callable_tools]
        calls = CallReader(self._format, names, chat.requires_call, allows_prose)
        return ReplyReader(calls if names else None)

    def grammar(self, chat: Conversation, answer: str | None) -> str:
        """Lark for a reply. If it makes no call it matches the rule `answer`, or is free prose."""
        form = self._format
        separator = form.separator if chat.parallel_calls else None
        more = f"({self._literal(separator)} call)*" if separator else ""
        rules = [
            f"calls: {self._literal(form.lead)} call {more} {self._literal(form.end)}",
            "call: " + " | ".join(f"call_{n}" for n in range(len(chat.callable_tools))),
        ]
        for n, function in enumerate(chat.callable_tools):
            # The lexer never backs up, so a head is cut as an answer in JSON would be.
            lexemes = re.findall(r'"[^"]*"|[^"]+', form.head(function.name))
            rules.append(f'call_{n}: {" ".join(map(json.dumps, lexemes))} arguments_{n} "}}"')
            rules.append(f"arguments_{n}: {_arguments_rule(function)}")
        return "\n".join([*self._start_rules(chat, answer), *rules])

    def _start_rules(self, chat: Conversation, answer: str | None) -> list[str]:
        marker = self._literal(self._format.marker)
        if chat.requires_call:
            return [f"start: {marker} calls"]
        if answer:
            return [f"start: {marker} calls | answer", f"answer: {answer}"]
        tags = "".join(f" | <[{token_id}]>" for token_id in self._prose_ids)
        text = "TEXT: /(?s:.*)/"
        if not marker:  # a SentencePiece model opens every reply with a space, a call too
            opening = r"OPENING: /\s*[^{\s](?s:.*)/"
            return [f'start: " "? calls | OPENING (TEXT{tags})*', opening, text]
        if self._format.marker not in self._control_ids:
            return ["start: TEXT | opening calls", f"opening[lazy]: TEXT {marker}", text]
        # Ordinary tokens may not spell the marker: the reader would take what follows for a call.
        words = f"WORDS: TEXT & ~(TEXT {json.dumps(self._format.marker)} TEXT)"
        more = f"(({tags.removeprefix(' | ')}) WORDS?)*" if tags else ""
        return [f"start: WORDS? {more} ({marker} calls)?", words, text]

    def _literal(self, text: str) -> str:
        """Lark for exactly `text`, in which a control token has to be named by its id."""
        controls = [re.escape(content) for content in self._control_ids if content in text]
        parts = re.split(f"({'|'.join(controls)})", text) if controls else [text]
        return " ".join(
            f"<[{self._control_ids[part]}]>" if part in self._control_ids else json.dumps(part)
            for part in parts
            if part
        )


def _arguments_rule(function: Tool) -> str:
    schema = described(function)["parameters"] | {"type": "object"}
    if schema.get("properties") == {} and not schema.get("required"):  # it takes no arguments
        schema = {"additionalProperties": False} | schema
    return json_rule(schema, isinstance(function, FunctionTool) and function.strict)


def _native_format(template: ChatTemplate) -> CallFormat | None:
    """Show the template a tool and a call, and see what it makes of them."""
    function = FunctionTool("probe", "described")
    calls = [{"type": "function", "function": {"name": "probe", "arguments": {"key": 1}}}]
    answer: Json = {"role": "assistant", "content": "", "tool_calls": calls}
    messages = _with_short_ids([{"role": "user", "content": "Go."}, answer])
    try:
        text = template.render(Conversation(messages, [function], add_generation_prompt=False))
    except TemplateError:
        return None
    for form in KNOWN_FORMATS:
        written = f'{form.marker}{form.lead}{form.head("probe")}{{"key": 1}}'
        if "described" in text and "".join(written.split()) in "".join(text.split()):
            return form
    return None


def _with_short_ids(messages: Sequence[Json]) -> list[Json]:
    def shorten(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]

    shortened = [dict(message) for message in messages]
    for message in shortened:
        if "tool_call_id" in message:
            message["tool_call_id"] = shorten(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": shorten(call.get("id", ""))} for call in calls]
    return shortened


def _instruction(chat: Conversation) -> str:
    listing = "\n".join(json.dumps(described(tool), ensure_ascii=False) for tool in chat.tools)
    when = "To answer," if chat.requires_call else "If a function helps to answer,"
    return f"{chat.tool_prompt or _INTRODUCTION}\n{listing}\n{when} {_HOW_TO_CALL}"


def _tell(messages: Sequence[Json], words: str | None) -> Sequence[Json]:
    """Add words to the last user message, since not every template has a system role."""
    if not words:
        return messages
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        return [*messages, {"role": "user", "content": words}]
    last = messages[users[-1]]
    told = last | {"content": f"{last['content']}\n\n{words}"}
    return [*messages[: users[-1]], told, *messages[users[-1] + 1 :]]


def _in_words(messages: Sequence[Json]) -> list[Json]:
    """Rewrite past calls and their results as ordinary turns."""
    names: dict[object, str] = {}  # of the calls so far, since some clients use one id for all
    turns: list[Json] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # they make one turn, since some templates need the roles to alternate
            pairs = [(names.get(m.get("tool_call_id"), "The function"), m["content"]) for m in run]
            results = "\n".join(f"{name} returned: {content}" for name, content in pairs)
            turns.append({"role": "user", "content": results + _AFTER_RESULTS})
        else:
            for message in run:
                names |= {c["id"]: c["function"]["name"] for c in message.get("tool_calls", ())}
                turns.append(_calls_in_words(message))
    return turns


def _calls_in_words(message: Json) -> Json:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    written = PLAIN.write((function["name"], function["arguments"]) for function in functions)
    return {"role": message["role"], "content": f"{message['content']}\n{written}".strip()}
