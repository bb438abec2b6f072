"""Works out the form of calls from samples: replies in which the names and values are known."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardline_router.chat.conversation import Json
from shardline_router.chat.forms import ID, Calls, Pairs, marker

NAME, OTHER_NAME = "probe_one", "probe_two"
WORDS = {"key_a": "value_a", "key_b": "value_b"}
_NUMBERS = {"key_a": 12345, "key_b": 67890}
_LINES = "line_a\nline_b"
_OBJECT = re.compile(r'\{\s*"key_a":\s*"value_a",\s*"key_b":\s*"value_b"\s*\}')

# Writes calls, each a name and arguments, with `ID` for their ids. Empty if it cannot.
Writer = Callable[[Sequence[tuple[str, Json]]], str]


def learn_calls(write: Writer) -> Calls | None:
    try:
        start, rest = _split(write([(NAME, WORDS)]), NAME)
        if found := _OBJECT.search(rest):
            middle, end, pairs = rest[: found.start()], rest[found.end() :], None
        else:
            middle, end, pairs = _learn_pairs(write)
    except ValueError:
        return None
    is_marked = marker(start.lstrip())
    if not is_marked and (not start.strip() or ID in start + middle):  # it could not be found
        return None
    calls = Calls((start.lstrip(),), (middle,), (), (end.rstrip(),), pairs)
    two = write([(NAME, WORDS), (OTHER_NAME, WORDS)])
    between = re.search(rf"{NAME}.*?value_b(.*?){OTHER_NAME}", two, re.DOTALL)
    if between:  # both this and `rest` close the arguments first
        closing = rest.partition("value_b")[2].removesuffix(end)
        calls = replace(calls, separators=(between[1].removeprefix(closing),))
    return calls


def _learn_pairs(write: Writer) -> tuple[str, str, Pairs]:
    _, head, after_key, between, tail = _split(
        write([(NAME, _NUMBERS)]), NAME, "key_a", "12345", "key_b"
    )
    _, tail = _split(tail, "67890")
    _, bare = _split(write([(NAME, {})]), NAME)
    middle = shared_start(head, bare)
    before_key, end = head[len(middle) :], bare[len(middle) :]
    after_value = tail.removesuffix(end)
    separator = between.removeprefix(after_value).removesuffix(before_key)
    _, _, to_string, _ = _split(write([(NAME, WORDS)]), NAME, "key_a", "value_a")
    quote = to_string.removeprefix(after_key)
    agrees = tail.endswith(end) and between == after_value + separator + before_key
    if not (agrees and after_key and to_string.startswith(after_key) and (quote or after_value)):
        raise ValueError("the arguments are not pairs")
    is_raw = quote != '"' and _LINES in write([(NAME, {"key_a": _LINES})])
    pairs = Pairs(before_key, after_key, after_value, separator, quote if is_raw else None)
    return middle, end, pairs


def shared_start(*texts: str) -> str:
    """What the texts all start with, short of a tag in which they part."""
    shared = os.path.commonprefix(texts)  # noqa: RUF071 (by character is right)
    return re.sub(r"<[^<>]*\Z|\[/?[A-Z_]*\Z", "", shared)


def _split(text: str, *known: str) -> list[str]:
    """The text around each of `known`, which have to come in that order."""
    parts = []
    for word in known:
        before, text = text.split(word, 1)
        parts.append(before)
    if known[0] in text:
        raise ValueError(f"{known[0]} is written twice")
    return [*parts, text]


def with_optional_ids(calls: Calls) -> Calls:
    """A server gives calls their ids, so models often leave out the one that a template writes."""

    def both(parts: tuple[str, ...]) -> tuple[str, ...]:
        bare = (re.sub(rf', "id": "{ID}"|\[[A-Z_]+\]{ID}', "", part) for part in parts)
        return tuple(dict.fromkeys([*parts, *bare]))

    return replace(
        calls, middles=both(calls.middles), separators=both(calls.separators), ends=both(calls.ends)
    )
