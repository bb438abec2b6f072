"""The grammar of a call's arguments, in any form, with the keys of an object in any order."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from shardline_router.chat.conversation import INPUT, CustomTool, Json, Tool
from shardline_router.chat.custom_input import input_rule
from shardline_router.chat.forms import Pairs
from shardline_router.chat.lark import ANY, Rules, either, literal, quoted, without
from shardline_router.chat.parameters import Parameters, choices, keywords, type_of, types_of
from shardline_router.chat.raw_strings import Lexemes, raw_string_rule, string_ends
from shardline_router.text.grammar import json_rule

_TRACKED_KEYS = 64  # the bits of a rule's parameter. Further keys are optional, and may repeat
_MOST_DEPTH = 24
_OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
_PAD = r"/ |\n {0,16}/?"  # where JSON may have whitespace
_HEX = "[0-9a-fA-F]"
_CHARACTER = (  # half of a surrogate pair is no text
    rf"\\u[0-9a-cA-CefEF]{_HEX}{{3}}|\\u[dD][0-7]{_HEX}{{2}}"
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
)
_JSON_STRING = rf'/"(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]|{_CHARACTER})*"/'
_PYTHON_STRING = rf"/'(?:[^'\\\x00-\x1f]|\\['\x22\\nrt]|\\x{_HEX}{{2}}|{_CHARACTER})*'/"
_PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}

# From a key's lexeme and its value's schema, to the rule of the two together.
Member = Callable[[str, object], str]


class Arguments:
    """Structure is written out here. Whatever else a schema asks is left to llguidance's JSON."""

    def __init__(
        self, rules: Rules, tool: Tool, pairs: Pairs | None, closings: Sequence[Lexemes] = ()
    ) -> None:
        self._closings = closings
        self._rules = rules
        self._tool = tool
        self._pairs = pairs
        self._schema = Parameters(tool)
        self._strict = self._schema.is_strict
        self._values: dict[int, str] = {}  # rules, by the id of their part of the schema
        self._objects: dict[tuple[int, ...], str] = {}
        # Each holds its node, so that the id stays taken.
        self._branches: dict[tuple[int, str | None], tuple[Json, str]] = {}
        self._depth = 0

    def rule(self) -> str:
        """Raises ValueError for a strict schema that the form cannot hold to."""
        top = self._schema.top()
        if top.get("properties") == {} and not top.get("required"):  # it takes no arguments
            top = {"additionalProperties": False} | top
        if self._pairs is None:
            if isinstance(self._tool, CustomTool):
                value = input_rule(self._rules, self._tool, '"', '"', escaped=True)
                return f'"{{" {_PAD} {quoted(json.dumps(INPUT))} /: ?/ {value} {_PAD} "}}"'
            is_loose = not self._strict and (_is_object(top) or top.get("properties"))
            return self._object(top) if is_loose else self._json(top)
        if self._strict and not _is_object(top):
            extra = sorted(keywords(top) - _OBJECT_KEYWORDS) or ["required"]
            raise ValueError(f"this model's calls cannot be held to `{extra[0]}` at the top level")
        key = rf"/[^\s{_escaped(self._pairs.after_key[0])}<>(){{}},]{{1,64}}/"
        return self._members(top, str, key, self._pair, literal(self._pairs.separator))

    def _members(
        self, node: Json, spell: Callable[[str], str], any_key: str, member: Member, separator: str
    ) -> str:
        """Each key at most once and in any order, until the required ones are there."""
        properties, required = node.get("properties"), node.get("required")
        known = properties if isinstance(properties, dict) else {}
        needed = [k for k in required if isinstance(k, str)] if isinstance(required, list) else []
        keys = list(dict.fromkeys([*needed, *(key for key in known if known[key] is not False)]))
        others = node.get(
            "additionalProperties", not known or not keywords(node) <= _OBJECT_KEYWORDS
        )
        lexemes = [quoted(spell(key)) for key in keys]
        name = self._rules.name()
        options = []
        for bit, (key, lexeme) in enumerate(zip(keys, lexemes, strict=True)):
            then = f"set_bit({bit}) %if bit_clear({bit})" if bit < _TRACKED_KEYS else "_"
            options.append(f"{member(lexeme, known.get(key, others))} {name}_rest::{then}")
        if others is not False:
            other = self._rules.lexeme(f"{any_key} & ~{either(lexemes)}" if keys else any_key)
            options.append(f"{member(other, others)} {name}_rest::_")
        if not options:
            return ""
        count = min(len(set(needed)), _TRACKED_KEYS)
        may_end = f" %if is_ones([0:{count}])" if count else ""
        runs_out = others is False and len(keys) <= _TRACKED_KEYS
        may_go_on = f" %if not(is_ones([0:{len(keys)}]))" if runs_out else ""
        if not keys:  # llguidance refuses a parameter that nothing reads
            one = member(other, others)
            return f"({one} ({separator} {one})*)?"
        self._rules.define(f"{name}::_", " | ".join(options))
        self._rules.define(f"{name}_rest::_", f'""{may_end} | {separator} {name}::_{may_go_on}')
        return f"{name}::0x0" if count else f"({name}::0x0)?"

    def _pair(self, key: str, node: object) -> str:
        pairs = self._pairs
        assert pairs is not None
        is_raw = self._schema.has_raw_strings(node, pairs)
        after = literal(pairs.after_value)
        values = []
        if isinstance(self._tool, CustomTool):
            values.append(self._custom_input(self._tool, pairs))
        elif is_raw and not pairs.quote and self._has_free_string(node):
            values.append(self._up_to_tag(pairs))  # is any value
        else:
            for branch in self._schema.branches(node):
                values.append(f"{self._branch(branch, pairs.quote if is_raw else None)} {after}")
        head = f"{literal(pairs.before_key)} {key} {literal(pairs.after_key)}"
        if pairs.quote == "'":  # one lexeme, as in `string_ends`
            head = self._rules.lexeme(head)
        return f"{head} {self._rules.rule(either(values))}"

    def _up_to_tag(self, pairs: Pairs) -> str:
        text = self._rules.lazy(f"{ANY} {quoted(pairs.value_tag)}")
        return f"{text} {literal(pairs.after_value.partition(pairs.value_tag)[2])}"

    def _custom_input(self, tool: CustomTool, pairs: Pairs) -> str:
        if pairs.quote == "" and tool.syntax == "text":
            return self._up_to_tag(pairs)
        if pairs.quote == "" or pairs.has_tag_quotes:
            quote = pairs.quote or ""
            return input_rule(self._rules, tool, quote, quote + pairs.after_value, escaped=False)
        options = [input_rule(self._rules, tool, '"', '"', escaped=True)]
        if tool.syntax == "text":
            options.append(self._raw_string if pairs.quote else _PYTHON_STRING)
        return f"{either(options)} {literal(pairs.after_value)}"

    def _has_free_string(self, node: object) -> bool:
        branches = self._schema.branches(node)
        return any("string" in types_of(branch) and not choices(branch) for branch in branches)

    def _value(self, node: object) -> str:
        """Inside a list or an object. It is named first, since it may hold itself."""
        if id(node) not in self._values:
            self._values[id(node)] = name = self._rules.name()
            pairs = self._pairs
            is_raw = pairs and pairs.has_tag_quotes and self._schema.has_raw_strings(node, pairs)
            quote = pairs.quote if pairs and is_raw else None
            self._depth += 1
            options = [self._branch(branch, quote) for branch in self._schema.branches(node)]
            self._depth -= 1
            self._rules.define(name, either(options))
        return self._values[id(node)]

    def _branch(self, node: Json, quote: str | None) -> str:
        """`quote` surrounds strings that are written unescaped."""
        if (id(node), quote) not in self._branches:
            body = self._new_branch(node, quote)
            self._branches[id(node), quote] = (
                node,
                body if body.isalnum() else self._rules.rule(body),
            )
        return self._branches[id(node), quote][1]

    def _new_branch(self, node: Json, quote: str | None) -> str:
        types = types_of(node)
        if self._depth > _MOST_DEPTH:
            return self._json(node)
        if "object" in types and not self._strict and node.get("properties") and not choices(node):
            return self._object(node)
        if types == {"object"} and _is_object(node) and (self._pairs or node.get("properties")):
            return self._object(node)
        if types == {"array"} and (items := self._list(node)):
            return items
        # llguidance's own strings lack most escapes, so free ones are written out here.
        is_free = keywords(node) <= {"type"} and not types.isdisjoint({"string", "object"})
        if self._pairs is None and not is_free:
            return self._json(node)
        values = choices(node)
        if values and (not self._strict or keywords(node) <= {"type", "enum", "const"}):
            return either(spelling for v in values for spelling in self._spellings(v, quote))
        if self._strict and keywords(node) - {"type"}:
            return self._json(node)
        if len(types) > 2:
            return self._anything(quote)
        if types == {"string"}:
            return self._string(quote)
        if types == {"object"}:
            return self._object({})
        if types <= {"boolean", "null"} and self._pairs:
            values = [None] if "null" in types else [True, False]
            return either(spelling for v in values for spelling in self._spellings(v, quote))
        return self._json(node)

    def _string(self, quote: str | None) -> str:
        if self._pairs is None:
            return _JSON_STRING
        if quote is None:
            return either([_JSON_STRING, _PYTHON_STRING])
        if quote == "'":
            return either([_JSON_STRING, self._raw_string])
        return self._rules.lexeme(f"{quoted(quote)} {without(quote)} {quoted(quote)}")

    @cached_property
    def _raw_string(self) -> str:
        assert self._pairs is not None
        return raw_string_rule(self._rules, string_ends(self._schema, self._pairs, self._closings))

    def _anything(self, quote: str | None) -> str:
        kinds = ("string", "number", "boolean", "null", "array", "object")
        return either(self._branch({"type": kind}, quote) for kind in kinds)

    def _spellings(self, value: Any, quote: str | None) -> list[str]:
        text = json.dumps(value, ensure_ascii=False)
        if type_of(value) != "string":
            return [quoted(text), quoted(_PYTHON_WORDS.get(text, text))]
        if quote is None:
            return [quoted(text), quoted(repr(value))]
        return [quoted(quote + value + quote), *([quoted(text)] if quote == "'" else [])]

    def _list(self, node: Json) -> str | None:
        least, most = node.get("minItems", 0), node.get("maxItems")
        is_bounded = (
            type(most) is int and type(least) is int and 1 <= most <= 1000 and least <= most
        )
        simple = keywords(node) <= {"type", "items", "minItems", "maxItems"}
        simple &= isinstance(node.get("items", {}), dict) and (most is None or is_bounded)
        if not (simple and type(least) is int and 0 <= least <= 1000):
            if self._strict or self._pairs is None:
                return None
            least, most = 0, None
        item = self._value(node.get("items"))
        more = f"{{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        items = item if most == 1 else f'{item} ("," {_PAD} {item}){more}'
        return self._rules.rule(f'"[" {_PAD} ({items} {_PAD}){"" if least else "?"} "]"')

    def _object(self, node: Json) -> str:
        """One rule for all that refer to it. It is named first, since it may hold itself."""
        parts = (id(node.get(key)) for key in ("properties", "required", "additionalProperties"))
        key = (*parts, keywords(node) <= _OBJECT_KEYWORDS)
        if key not in self._objects:
            self._objects[key] = name = self._rules.name()
            self._rules.define(name, self._new_object(node))
        return self._objects[key]

    def _new_object(self, node: Json) -> str:
        def member(key: str, value: object) -> str:
            if self._pairs and not bare and key.startswith('"'):
                key = either([key, quoted(repr(json.loads(json.loads(key))))])
            return f"{key} /: ?/ {self._value(value)}"

        bare = self._pairs is not None and self._pairs.has_tag_quotes
        if bare:
            members = self._members(node, str, r'/[^\s:,<>{}"\x27][^:<{}]{0,63}/', member, '","')
        else:
            any_key = self._string(None)
            members = self._members(node, quoted, any_key, member, f'"," {_PAD}')
        pad = "" if bare or not members else _PAD
        return f'"{{" {pad} {members} {pad} "}}"'

    def _json(self, node: Json) -> str:
        if '"$ref"' not in json.dumps(node):
            node = {key: node[key] for key in node if key in keywords(node) | {"then", "else"}}
        elif self._depth or self._pairs or not self._strict:  # references start at the tool's root
            both = json.dumps(node | {"$defs": {"root": self._schema.root}})
            node = json.loads(both.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        else:
            node = self._schema.root | {"type": "object"}
        return self._rules.rule(json_rule(node, self._strict))


def _is_object(node: Json) -> bool:
    """Whether it says no more than which keys there are, and what each holds."""
    required = node.get("required", [])
    fits = isinstance(required, list) and len(required) <= _TRACKED_KEYS
    return fits and keywords(node) <= _OBJECT_KEYWORDS


def _escaped(character: str) -> str:
    return f"\\x{{{ord(character):x}}}"
