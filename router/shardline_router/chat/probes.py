"""Learns a model's form, and what its template can render, by showing the template messages."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from shardline_router.chat.conversation import Conversation, FunctionTool, Json, past_call
from shardline_router.chat.declared import Declared
from shardline_router.chat.forms import CONVENTIONS, ID, Calls, Form, Reasoning, marker
from shardline_router.chat.history import Abilities, with_ids
from shardline_router.chat.samples import (
    NAME,
    OTHER_NAME,
    WORDS,
    learn_calls,
    shared_start,
    with_optional_ids,
)
from shardline_router.chat.template import ChatTemplate, thinking_switches
from shardline_router.errors import TemplateError

_QUESTION, _TEXT, _THOUGHT, _RESULT = "ProbeQuestion", "ProbeText", "ProbeThought", "ProbeResult"
_DESCRIPTION, _RULE, _LATER_RULE = "ProbeDescription", "ProbeRule", "ProbeAddition"
_USER: Json = {"role": "user", "content": _QUESTION}
_NEXT_USER: Json = {"role": "user", "content": "Go on."}
_ANSWER: Json = {"role": "assistant", "content": _TEXT}
_SCHEMA = {"type": "object", "properties": {key: {"type": "string"} for key in WORDS}}
_TOOLS = [FunctionTool(name, _DESCRIPTION, _SCHEMA) for name in (NAME, OTHER_NAME)]
_ONE = [(NAME, WORDS)]
_THINKING_TAG = re.compile(r"</([\w:]*think\w*)>|\[/(THINK\w*)\]")


class Probes:
    def __init__(self, template: ChatTemplate, end_texts: Collection[str]) -> None:
        self._template = template
        self._end_texts = [text for text in end_texts if text]
        self._abilities = Abilities()
        self._opening = self._after_question([], add_generation_prompt=True)
        self._past = self._after_question([_ANSWER, _NEXT_USER]).partition(_TEXT)[0]
        # Between a question and the first thing that the model writes.
        self._header = shared_start(self._opening, self._past).rstrip()
        self._reasoning: Reasoning | None = None

    def learn(self, declared: Declared, assumed: Reasoning | None) -> tuple[Form, Abilities]:
        """`assumed` is the reasoning to expect if the model shows none."""
        self._learn_call_messages()
        reasoning = declared.reasoning() or self._written_reasoning() or self._named_reasoning()
        self._reasoning = reasoning = reasoning or assumed
        if reasoning:
            self._header = self._header.partition(reasoning.open)[0].rstrip()
        form = Form(reasoning=reasoning, text_header=self._text_header() if reasoning else "")
        written = learn_calls(self._write_calls)
        if calls := declared.calls(self._write_calls):
            form = replace(form, calls=calls, source="response_template")
        elif calls := written or self._described_calls():
            form = replace(form, calls=calls, source="chat_template")
        if calls:
            form = self._with_variants(form)
        return form, self._learn_abilities(form, writes_calls=written is not None)

    def has_thinking_switch(self) -> bool:
        on, off = (self._render([_USER], True, (), thinks) for thinks in (True, False))
        return on != off

    # Rendering

    def _render(
        self,
        messages: Sequence[Json],
        add_generation_prompt: bool = False,
        tools: Sequence[FunctionTool] = _TOOLS,
        thinks: bool = True,
    ) -> str:
        chat = Conversation(
            with_ids(messages, self._abilities),
            tools,
            add_generation_prompt=add_generation_prompt,
            template_variables=thinking_switches(thinks),
        )
        try:
            return self._template.render(chat)
        except TemplateError:
            return self._render(messages, add_generation_prompt, (), thinks) if tools else ""

    def _after_question(self, messages: Sequence[Json], add_generation_prompt: bool = False) -> str:
        return self._render([_USER, *messages], add_generation_prompt).partition(_QUESTION)[2]

    def _reply(self, message: Json) -> str:
        """What the model would have generated for `message`, without its end token."""
        text = self._after_question([message]).removeprefix(self._header)
        closing = self._after_question([_ANSWER]).partition(_TEXT)[2]
        ends = [place for end in self._end_texts if (place := text.find(end)) >= 0]
        return text[: min(ends)] if ends else text.removesuffix(closing)

    def _calling(self, calls: Sequence[tuple[str, Json]], **fields: str) -> Json:
        past = [past_call(f"id{number}", *call) for number, call in enumerate(calls)]
        content = self._abilities.no_content
        return {"role": "assistant", "content": content, "tool_calls": past, **fields}

    def _write_calls(self, calls: Sequence[tuple[str, Json]]) -> str:
        message = self._calling(calls)
        text = self._reply(message)
        if self._reasoning:  # some templates write an empty thinking
            text = text.rpartition(self._reasoning.close)[2]
        if not self._abilities.named_ids:
            for call in with_ids([message], self._abilities)[0]["tool_calls"]:
                text = text.replace(call["id"], ID)
        return re.sub(r"\b[01]\b", ID, text)  # the call's number

    # Reasoning

    def _written_reasoning(self) -> Reasoning | None:
        """From a turn with reasoning. Some templates write it only before a call."""
        before, _, rest = self._reply(_ANSWER | {"reasoning_content": _THOUGHT}).partition(_THOUGHT)
        if rest:
            self._reasoning = Reasoning(before, "")
            after = rest.partition(_TEXT)[0].removesuffix(self._text_header())
        else:
            thoughtful = self._reply(self._calling(_ONE, reasoning_content=_THOUGHT))
            before, _, rest = thoughtful.partition(_THOUGHT)
            after = rest.removesuffix(self._reply(self._calling(_ONE)).lstrip())
        found = Reasoning(before.lstrip(), after)
        return found if found.open and found.close and NAME not in after else None

    def _named_reasoning(self) -> Reasoning | None:
        """From a pair of tags that the template only mentions."""
        if not (found := _THINKING_TAG.search(self._template.source)):
            return None
        return Reasoning(found[0].replace("/", "", 1) + "\n", f"\n{found[0]}\n\n")

    def _text_header(self) -> str:
        assert self._reasoning is not None
        header = self._past.removeprefix(self._header).strip()
        return "" if self._reasoning.open in header else header

    # Calls

    def _learn_call_messages(self) -> None:
        with_empty = self._after_question([self._calling(_ONE)])
        self._abilities = Abilities(no_content=None)
        with_none = self._after_question([self._calling(_ONE)])
        if not 0 < len(with_none) < len(with_empty):  # else "" is written as a turn of its own
            self._abilities = Abilities()
        if "value_a" in with_empty and NAME not in with_empty:  # the id has to hold the name
            self._abilities = replace(self._abilities, named_ids=True)

    def _described_calls(self) -> Calls | None:
        prompt = self._render([_USER], True)
        known = (calls for calls in CONVENTIONS if marker(calls.starts[0]) in prompt)
        return next(known, None) if _DESCRIPTION in prompt else None

    def _with_variants(self, form: Form) -> Form:
        """Add what models write, although their templates write a past turn another way."""
        calls = with_optional_ids(form.calls)
        text = self._reply(self._calling(_ONE, content=_TEXT))
        calls = replace(calls, text_follows=0 <= text.find(NAME) < text.find(_TEXT))
        start, middle = calls.starts[0], calls.middles[0]
        if not marker(start) and "<|python_tag|>" in self._template.source:
            calls = replace(calls, starts=(start, f"<|python_tag|>{start}"))
        if start == '{"name": "':
            calls = replace(calls, starts=(*calls.starts, '{"type": "function", "name": "'))
        if start.endswith(">\n<function="):
            calls = replace(calls, starts=(*calls.starts, "<function="))
        gap = f"\n{start}"
        spaced = [s.removesuffix(gap) + f"\n{gap}" for s in calls.separators if s.endswith(gap)]
        calls = replace(calls, separators=(*calls.separators, *spaced))
        # Harmony lets the recipient follow the channel, and has a channel for words before a call.
        if form.text_header and (found := re.match(r"(<\|channel\|>\w+).*(<[^<>]+>)$", middle)):
            channel, message = found.groups()
            kinds = (" <|constrain|>json", "<|constrain|>json", " <|constrain|>JSON", " json", "")
            middles = (before + kind + message for before in ("", channel) for kind in kinds)
            starts = (start, f"{channel} {start}")
            calls = replace(calls, starts=starts, middles=(middle, *middles))
            form = replace(form, preamble_header=channel + message, content_types=kinds)
        return replace(form, calls=calls)

    # Histories

    def _learn_abilities(self, form: Form, writes_calls: bool) -> Abilities:
        def shows(messages: Sequence[Json], *words: str) -> bool:
            text = self._render(messages, True)
            return all(word in text for word in words)

        system = {"role": "system", "content": _RULE}
        later = {"role": "system", "content": _LATER_RULE}
        result = {"role": "tool", "tool_call_id": "id0", "content": _RESULT}
        call = self._calling(_ONE) if writes_calls else _ANSWER
        talk = self._calling(_ONE, content=_TEXT, reasoning_content=_THOUGHT)
        two = self._calling([*_ONE, (OTHER_NAME, {"key_a": "value_c"})])
        reasoning = form.reasoning
        inline = reasoning.before + _THOUGHT + reasoning.after + _TEXT if reasoning else _TEXT
        # One that passes for the user's words leaves a model unaware that its call was answered.
        as_result, as_user = (
            self._render([_USER, call, result | {"role": role}], True) for role in ("tool", "user")
        )
        shows_results = _RESULT in as_result and as_result != as_user
        return replace(
            self._abilities,
            lists_tools=form.source != "prompt" and shows([_USER], _DESCRIPTION),
            writes_calls=writes_calls and shows_results,
            writes_results=form.source != "prompt" and shows_results,
            several_calls=shows([_USER, two], "value_a", "value_c"),
            text_with_calls=_TEXT in self._reply(talk).partition(NAME)[0],
            writes_reasoning=shows([_USER, call | {"reasoning_content": _THOUGHT}], _THOUGHT),
            keeps_inline_reasoning=shows([_USER, _ANSWER | {"content": inline}], _THOUGHT),
            keeps_reasoning_with_calls=shows(
                [_USER, self._calling(_ONE, content=inline)], _THOUGHT
            ),
            first_system=shows([system, _USER], _RULE),
            system_in_any_turn=shows([system, _USER, call], _RULE),
            lone_system=shows([system], _RULE),
            later_system=shows([system, _USER, _ANSWER, later, _NEXT_USER], _RULE, _LATER_RULE),
        )
