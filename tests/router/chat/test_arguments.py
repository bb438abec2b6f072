"""The grammar of arguments: its size, and spellings that models write and templates do not."""

import ast
import json
from dataclasses import replace

import pytest

from shardline_router.api.constraint import Constraint
from shardline_router.api.context import refuse_if
from shardline_router.chat.arguments import Arguments
from shardline_router.chat.conversation import CustomTool, FunctionTool
from shardline_router.chat.lark import Rules
from shardline_router.errors import InvalidRequest
from tests.router.chat.models import Forbidden, Turn
from tests.router.chat.test_forms import CHAT, INTEGER, STRING, check


def offering(**properties):
    return replace(CHAT, tools=[FunctionTool("f", "", {"properties": properties})])


def call(**arguments):
    return Turn(calls=[("f", arguments)])


@pytest.mark.parametrize("kind", ["object", ["object", "null"]])
def test_a_shared_definition_is_written_once_and_enforced(chatter, kind):
    inner = {f"q{n}": INTEGER for n in range(100)} | {"self": {"$ref": "#/$defs/a"}}
    shared = {
        "u": {"anyOf": [{"$ref": "#/$defs/a"}] * 20},
        "a": {"type": kind, "properties": inner},
    }
    schema = {"properties": {f"p{n}": {"$ref": "#/$defs/u"} for n in range(100)}, "$defs": shared}
    tool, rules = FunctionTool("f", "", json.loads(json.dumps(schema))), Rules()
    assert rules.text(Arguments(rules, tool, None).rule()).count("q99") == 1
    check(chatter("own-json"), call(p7={"q1": 1}), replace(CHAT, tools=[tool]))
    with pytest.raises(Forbidden):
        check(chatter("own-json"), call(p7={"q1": "one"}), replace(CHAT, tools=[tool]))


def test_a_grammar_stops_growing_at_the_limit():
    rules = Rules()
    rules.define("a", "x" * 150_000)
    with pytest.raises(InvalidRequest, match="limited to 200000"):
        rules.define("b", "x" * 150_000)


def test_the_most_tools_are_enforced(chatter):
    schema = {"properties": {"a": INTEGER, "b": STRING}}
    chat = replace(CHAT, tools=[FunctionTool(f"f{n}", "", schema) for n in range(512)])
    check(chatter("own-json"), Turn(calls=[("f511", {"a": 1})]), chat)
    with pytest.raises(Forbidden):
        check(chatter("own-json"), Turn(calls=[("f511", {"a": "one"})]), chat)


def test_one_request_does_not_loosen_anothers_tools(chatter):
    model, chat = chatter("own-json"), offering(a={"enum": [f"a{n}" for n in range(200)]})

    def compile(lark, param):
        refuse_if("x" * 50 in lark and "a199" in lark, param, "is too large")
        return model.codec.grammars.compile(lark, param)

    large = replace(chat, format=Constraint(type="regex", value="x" * 50))
    model.chat.plan(large, "", compile, "format")
    with pytest.raises(Forbidden):
        check(model, call(a="other"), chat)


@pytest.mark.parametrize("schema", [STRING, {}])
@pytest.mark.parametrize(("text", "value"), [("", ""), ("\n", ""), ("x", "x"), ("x\n\n", "x\n")])
def test_a_tagged_value_ends_at_its_tag(chatter, schema, text, value):
    model = chatter("Qwen3-Coder")
    reply = "<tool_call>\n<function=f>\n{}</function>\n</tool_call>".format
    two = f"<parameter=a>\n{text}</parameter>\n<parameter=b>\ny\n</parameter>\n"
    assert model.reply(offering(a=schema, b=STRING), reply(two)) == call(a=value, b="y")
    custom = replace(CHAT, tools=[CustomTool("f")])
    one = f"<parameter=input>\n{text}</parameter>\n"
    assert model.reply(custom, reply(one)).calls == [("f", value)]


@pytest.mark.parametrize("text", [r"\u00e9", r"\ud83d\ude00", r"a\/b", "a\x7fb"])
@pytest.mark.parametrize(
    ("schema", "value"),
    [(STRING, '"%s"'), ({}, '[1, null, "%s"]'), ({"type": "object"}, '{"k": ["%s"]}')],
)
def test_a_string_without_limits_takes_any_json(chatter, schema, value, text):
    reply = chatter("own-json").reply(offering(a=schema), f'<do>f#1 {{"a": {value % text}}}</do>')
    assert reply == call(a=json.loads(value % text))


def test_a_free_json_value_is_not_python(chatter):
    for value in ["None", "True", "'a'"]:
        with pytest.raises(Forbidden):
            chatter("own-json").reply(offering(a={}), f'<do>f#1 {{"a": {value}}}</do>')


@pytest.mark.parametrize("name", ["own-json", "own-tagged", "own-python"])
def test_nullable_allows_null(chatter, name):
    for schema, value in [(STRING, "x"), (INTEGER, 1), ({"enum": ["x"]}, "x")]:
        for each in (None, value):
            check(chatter(name), call(a=each), offering(a=schema | {"nullable": True}))


@pytest.mark.parametrize(
    "value",
    [
        "x = ''",
        "'" * 3 + "doc" + "'" * 3,
        "rock 'n roll",
        "f('a', k=1), g(['b'])]",
        "'), x",
        r"C:\d",
    ],
)
def test_an_unescaped_string_ends_before_a_key_or_the_calls_end(chatter, value):
    turn = Turn(calls=[("f", {"a": value, "b": value}), ("f", {"b": value})])
    check(chatter("LFM2.5"), turn, offering(a=STRING, b=STRING))
    any_keys = replace(CHAT, tools=[FunctionTool("f", "", {"type": "object"})])
    check(chatter("LFM2.5"), call(a=value.replace("k=", ""), b=1), any_keys)


@pytest.mark.parametrize("text", [r"'l1\nl2'", r"'it\'s \\ \x41\u00e9'"])
def test_pythons_escapes_are_read(chatter, text):
    reply = f"<|tool_call_start|>[f(a={text})]<|tool_call_end|>"
    assert chatter("LFM2.5").reply(offering(a=STRING), reply) == call(a=ast.literal_eval(text))
