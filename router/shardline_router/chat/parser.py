"""Splits the text of one reply into events. How the text is cut does not change the result.

The grammar has forced the spelling of every call, so the parser checks nothing.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from shardline_router.chat.conversation import (
    CallDelta,
    CustomTool,
    Event,
    ReasoningDelta,
    TextDelta,
    Tool,
)
from shardline_router.chat.forms import Form, Pairs, marker, split_header
from shardline_router.chat.grammar import Thinking
from shardline_router.chat.parameters import Parameters, choices
from shardline_router.chat.raw_strings import closings_of, read_raw_string, string_ends
from shardline_router.chat.source import Ended, Reading, Sink, Source
from shardline_router.chat.values import (
    Unescaper,
    escaped,
    read_string,
    read_to_tag,
    read_value,
    whole_value,
)

_SPACE = re.compile(r"\s*")


def add_event(events: list[Event], event: Event) -> None:
    """Join it to the last, if it goes on with that."""
    last = events[-1] if events else None
    if isinstance(event, CallDelta):
        if isinstance(last, CallDelta) and last.number == event.number:
            event = replace(last, arguments=last.arguments + event.arguments)
            events.pop()
    elif isinstance(last, type(event)):
        event = type(event)(last.text + event.text)
        events.pop()
    events.append(event)


class _Trimmed:
    """Passes text on without its leading line ends, and holds back whitespace at its end."""

    def __init__(self, sink: Sink, trims_start: bool) -> None:
        self._sink = sink
        self._at_start = trims_start
        self._space = ""

    def feed(self, text: str) -> None:
        if self._at_start:
            text = text.lstrip("\n")
            self._at_start = not text
        if words := text.rstrip():
            self._sink(self._space + words)
            self._space = ""
        self._space += text[len(words) :]

    def flush(self) -> None:
        self._sink(self._space)
        self._space = ""


class ReplyParser:
    """Unless `allows_prose`, a call counts only at the start: a formatted answer may quote one."""

    def __init__(
        self,
        form: Form,
        tools: Sequence[Tool],
        thinking: Thinking,
        allows_prose: bool = True,
        requires_call: bool = False,
        separates_reasoning: bool = True,
    ) -> None:
        self._form = form
        self._tools = {tool.name: tool for tool in tools}
        self._allows_prose = allows_prose
        self._requires_call = requires_call
        self._separates = separates_reasoning
        self._source = Source()
        self._events: list[Event] = []
        self._calls = 0
        self._is_custom = False
        self.is_thinking = False
        self.thoughts = 0  # how many were begun
        self.made_whole_calls = False
        self._reading = self._read(thinking)
        next(self._reading)

    def feed(self, text: str, is_last: bool) -> list[Event]:
        self._source.text += text
        self._source.has_ended = is_last
        with suppress(Ended):
            next(self._reading, None)
        events, self._events = self._events, []
        return events

    def _say(self, text: str) -> None:
        if text:
            add_event(self._events, TextDelta(text))

    def _think(self, text: str) -> None:
        if text:
            add_event(self._events, ReasoningDelta(text))

    def _argue(self, text: str) -> None:
        if text:
            add_event(self._events, CallDelta(self._calls - 1, None, text, self._is_custom))

    def _read(self, thinking: Thinking) -> Reading[None]:
        form, source = self._form, self._source
        if form.reasoning and thinking == "open":
            yield from self._read_thought("")
        elif form.reasoning and thinking == "possible":
            space = yield from source.run(_SPACE)
            if (yield from source.choose([form.reasoning.open])):
                yield from self._read_thought(space + form.reasoning.open)
            else:
                source.text = space + source.text
        if form.text_header:
            yield from self._read_channels()
        elif self._tools and self._allows_prose and not self._requires_call:
            yield from self._read_prose()
        else:
            yield from self._read_answer()

    def _read_thought(self, opening: str) -> Reading[None]:
        assert self._form.reasoning is not None
        close = self._form.reasoning.close
        self.is_thinking = True
        self.thoughts += 1
        if self._separates:
            yield from self._source.through(close, _Trimmed(self._think, True).feed)
        else:
            self._say(opening)
            yield from self._source.through(close, self._say)
            self._say(close)
        self.is_thinking = False

    def _text(self) -> _Trimmed:
        return _Trimmed(self._say, self._form.reasoning is not None and self._separates)

    def _read_channels(self) -> Reading[None]:
        form, source = self._form, self._source
        assert form.reasoning is not None
        thought, _ = split_header(form.reasoning.open)
        preamble, _ = split_header(form.preamble_header)
        final, end = split_header(form.text_header)
        any_channel = marker(final) if end else ""
        stems = [stem for stem in (thought, preamble, final, any_channel) if stem]
        while True:
            yield from source.run(_SPACE)
            if self._tools and (yield from source.match(form.calls.starts)):
                return (yield from self._read_calls())
            stem = yield from source.choose(stems)
            if stem and end:  # the channel alone says what follows
                yield from source.collect(end)
            if stem == thought:
                yield from self._read_thought(form.reasoning.open)
            elif stem == preamble:
                yield from source.through(form.reasoning.close, self._say)
            elif stem or not source.is_cut_short([*stems, *form.calls.starts]):
                return (yield from self._read_rest(_Trimmed(self._say, False)))
            else:
                return

    def _read_rest(self, text: _Trimmed) -> Reading[None]:
        while True:
            text.feed(self._source.take(len(self._source.text)))
            text.flush()
            yield from self._source.more()

    def _read_answer(self) -> Reading[None]:
        """Calls, or else text to the end."""
        if self._tools:
            space = yield from self._source.run(_SPACE)
            if self._requires_call or (yield from self._is_at_call()):
                return (yield from self._read_calls())
            self._source.text = space + self._source.text
        yield from self._read_rest(self._text())

    def _read_prose(self) -> Reading[None]:
        source, text = self._source, self._text()
        starts = self._form.calls.starts
        signs = list({marker(start) or start for start in starts})
        try:
            while True:
                sign = yield from source.before(signs, text.feed)
                if marker(sign) or (yield from self._is_at_call()):
                    break
                text.feed(source.take(1))
        except Ended:
            return text.flush()
        yield from self._read_calls()

    def _is_at_call(self) -> Reading[bool]:
        calls, source = self._form.calls, self._source
        found = yield from source.match(calls.starts)
        if found and not marker(found[0]):
            found = yield from source.match(list(self._tools), found[1])
            found = found and (yield from source.match(calls.middles, found[1]))
        return found is not None

    def _read_calls(self) -> Reading[None]:
        calls, source = self._form.calls, self._source
        lead = yield from source.choose(calls.starts)
        while lead is not None and lead not in calls.ends:
            self.made_whole_calls = False
            name = yield from source.choose(list(self._tools))
            if name is None or (yield from source.choose(calls.middles)) is None:
                return
            tool = self._tools[name]
            self._is_custom = isinstance(tool, CustomTool)
            add_event(self._events, CallDelta(self._calls, name, "", self._is_custom))
            self._calls += 1
            yield from self._read_pairs(tool, calls.pairs) if calls.pairs else self._read_object()
            self.made_whole_calls = True
            lead = yield from source.choose([*calls.separators, *calls.ends])
        if lead is not None and calls.text_follows:
            yield from self._read_rest(_Trimmed(self._say, True))

    def _read_object(self) -> Reading[None]:
        source = self._source
        if not self._is_custom:
            return (yield from read_value(source, self._argue))
        yield from source.collect(":")
        yield from source.run(_SPACE)
        yield from source.peek()
        yield from read_string(source, Unescaper(self._argue).feed)
        yield from source.collect("}")

    def _read_pairs(self, tool: Tool, pairs: Pairs) -> Reading[None]:
        calls, source, schema = self._form.calls, self._source, Parameters(tool)
        # Of a custom tool's arguments, only the text of the one string is passed on.
        structure: Sink = len if self._is_custom else self._argue
        structure("{")
        lead, comma = pairs.before_key, ""
        while True:
            found = yield from source.match([lead, *calls.separators, *calls.ends])
            if found is None:
                raise Ended
            if found[0] != lead:
                structure("}")
                return
            source.take(found[1])
            key = yield from source.collect(pairs.after_key)
            structure(f'{comma}"{escaped(key)}": ')
            yield from self._read_pair_value(schema, schema.of(key), pairs, structure)
            lead, comma = pairs.separator + pairs.before_key, ", "

    def _read_pair_value(
        self, schema: Parameters, node: object, pairs: Pairs, structure: Sink
    ) -> Reading[None]:
        source, types = self._source, schema.types(node)
        is_raw = schema.has_raw_strings(node, pairs)
        raw: Sink = self._argue if self._is_custom else lambda text: self._argue(escaped(text))
        if is_raw and not pairs.quote and types != {"string"}:  # only the whole of it can tell
            parts: list[str] = []
            yield from read_to_tag(source, pairs, parts.append)
            text = "".join(parts)
            value = whole_value(text)
            is_other = value and value[0] != '"' and schema.admits(node, json.loads(value))
            self._argue(value if value and is_other else f'"{escaped(text)}"')
            return
        first = yield from source.peek()
        if is_raw and not pairs.quote:
            structure('"')
            yield from read_to_tag(source, pairs, raw)
            structure('"')
            return
        string: Reading[object]
        if is_raw and pairs.quote == first == "'":
            ends = string_ends(schema, pairs, closings_of(self._form.calls, list(self._tools)))
            is_free = not any(map(choices, schema.branches(node)))
            string = read_raw_string(source, ["".join(end) for end in ends], raw, is_free)
        elif pairs.has_tag_quotes and (quote := (yield from source.choose([pairs.quote or ""]))):
            string = source.through(quote, raw)
        elif first in "\"'":
            string = read_string(source, Unescaper(raw).feed)
        else:
            yield from read_value(source, structure, pairs.quote if pairs.has_tag_quotes else None)
            yield from source.choose([pairs.after_value])
            return
        structure('"')
        yield from string
        structure('"')
        yield from source.choose([pairs.after_value])
