"""Reads a value in JSON, in Python's syntax or with tags for quotes, and writes it as JSON."""

import json
import re

from pydantic_core import from_json

from shardline_router.chat.forms import Pairs
from shardline_router.chat.source import Ended, Reading, Sink, Source

_WORD = re.compile(r"[\w.+-]*")
_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_ESCAPES = {"'": "'", "x": r"\u00"}  # those that JSON spells another way


def escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def read_value(source: Source, sink: Sink, tag_quote: str | None = None) -> Reading[None]:
    """JSON is passed on as it is."""
    closers: list[str] = []
    expects_key = False
    while True:
        letter = yield from source.peek()
        if letter in "[{":
            closers.append("]" if letter == "[" else "}")
            sink(source.take(1))
        elif letter in "]},:" or letter.isspace():
            closers = closers[:-1] if letter in "]}" else closers
            sink(source.take(1))
        elif letter in "\"'":
            sink('"')
            yield from read_string(source, sink)
            sink('"')
        elif expects_key:
            sink(f'"{escaped((yield from source.collect(":")))}":')
        elif tag_quote and (yield from source.choose([tag_quote])):
            sink('"')
            yield from source.through(tag_quote, lambda text: sink(escaped(text)))
            sink('"')
        else:
            word = (yield from source.run(_WORD)) or source.take(1)
            sink(_JSON_WORDS.get(word, word))
        if not letter.isspace():
            if not closers:
                return
            expects_key = letter in "{," and closers[-1] == "}"


def read_string(source: Source, sink: Sink) -> Reading[None]:
    """Of a string with escapes, pass on what stands between the quotes in JSON."""
    quote = source.take(1)
    inside = sink if quote == '"' else lambda text: sink(escaped(text))
    while (yield from source.before([quote, "\\"], inside)) != quote:
        source.take(1)
        letter = yield from source.peek()
        source.take(1)
        sink(_PYTHON_ESCAPES.get(letter, f"\\{letter}"))
    source.take(1)


def read_to_tag(source: Source, pairs: Pairs, sink: Sink) -> Reading[None]:
    """A string without quotes, and all that closes it."""
    line_end, tag, rest = pairs.after_value.partition(pairs.value_tag)
    found = yield from source.before([line_end + tag, tag], sink)
    source.take(len(found))
    yield from source.choose([rest])


def whole_value(text: str) -> str | None:
    """`text` as JSON, if it is one value and no more."""
    source = Source()
    source.text, source.has_ended = text.strip(), True
    parts: list[str] = []
    try:
        list(read_value(source, parts.append))
        from_json("".join(parts), allow_inf_nan=False)
    except (Ended, ValueError):
        return None
    return None if source.text else "".join(parts)


class Unescaper:
    """Turns the inside of a JSON string back into text, piece by piece."""

    _WHOLE = re.compile(r"(?:[^\\]+|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....|\\[^u])*")

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held = ""

    def feed(self, text: str) -> None:
        text = self._held + text
        whole = self._WHOLE.match(text)
        assert whole is not None
        self._held = text[whole.end() :]
        self._sink(json.loads(f'"{whole[0]}"', strict=False))
