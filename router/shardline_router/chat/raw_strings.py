"""Unescaped strings in single quotes: one ends at a quote before a key or the call's end."""

import re
from collections.abc import Sequence

from shardline_router.chat.forms import ID, Calls, Pairs
from shardline_router.chat.lark import ANY, Rules, cut, either, literal
from shardline_router.chat.parameters import Parameters
from shardline_router.chat.source import Ended, Reading, Sink, Source
from shardline_router.chat.values import Unescaper, read_string

Lexemes = tuple[str, ...]  # a text, cut as the grammar cuts it
_ESCAPED = re.compile(
    r"""(?:[^'\\\x00-\x1f]|\\['"\\nrt]|\\x[0-9a-fA-F]{2}|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})*"""
)


def closings_of(calls: Calls, names: Sequence[str]) -> list[Lexemes]:
    """What may follow a call's arguments. Empty if the form has no such strings."""
    if calls.pairs is None or calls.pairs.quote != "'":
        return []
    heads = [name + middle for name in names for middle in calls.middles]
    further = [(*lead, head) for lead in map(cut, calls.separators) for head in heads]
    return [tuple(cut(end)) for end in calls.ends if end] + further


def string_ends(schema: Parameters, pairs: Pairs, closings: Sequence[Lexemes]) -> list[Lexemes]:
    """What makes the quote before it a string's last."""
    top = schema.top()
    properties, required = top.get("properties"), top.get("required")
    keys = [*properties] if isinstance(properties, dict) else []
    if top.get("additionalProperties", not keys) is not False:
        keys.append(ID)
    keys += [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
    lead = cut(pairs.separator)
    ends = [*((*lead, pairs.before_key + key + pairs.after_key) for key in keys), *closings]
    return [(*cut(pairs.after_value), *end) for end in ends]


def raw_string_rule(rules: Rules, ends: Sequence[Lexemes]) -> str:
    return rules.rule(f"/'[^']*'/ {_to_next_quote(rules, ends)}*")


def _to_next_quote(rules: Rules, ends: Sequence[Lexemes]) -> str:
    """Text that starts with none of `ends`. As far as it follows one, it has that one's lexemes."""
    tails: dict[str, list[Lexemes]] = {}
    for end in ends:
        tails.setdefault(end[0], []).append(end[1:])
    options = [rules.lexeme(f"/[^']*'/ & ~({either(map(literal, tails))} {ANY})")]
    for head, rests in tails.items():
        if all(rests):
            options.append(f"{literal(head)} {_to_next_quote(rules, rests)}")
    return rules.rule(either(options))


def read_raw_string(
    source: Source, ends: Sequence[str], sink: Sink, may_escape: bool
) -> Reading[None]:
    """Models also write Python's escapes. They count if the whole string is valid in Python."""
    passed: list[bool] = []  # for each piece before the first backslash, whether Python allows it
    held: list[str] = []

    def keep(text: str) -> None:
        if held:
            held.append(text)
            return
        plain, backslash, rest = text.partition("\\")
        passed.append(_ESCAPED.fullmatch(plain) is not None)
        sink(plain)
        if backslash:
            held.append(backslash + rest)

    source.take(1)
    while True:
        yield from source.through("'", keep)
        if (yield from source.match(ends)):
            break
        if source.is_cut_short(ends):
            raise Ended
        keep("'")
    text = "".join(held)
    if may_escape and all(passed) and _ESCAPED.fullmatch(text):
        whole = Source()
        whole.text = f"'{text}'"
        yield from read_string(whole, Unescaper(sink).feed)
    else:
        sink(text)
