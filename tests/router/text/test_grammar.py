"""Structured output, from an engine that draws any token that the mask allows."""

import json
import re

import jsonschema
import pytest

from shardline_router.text.schemas import for_generation
from tests.router.fake_engine import allowed_ids
from tests.router.tokenizers_for_tests import EOS

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def draw(server, constraint, **body):
    server.engine.script = None
    reply = server.ok(
        "/v1/completions", prompt="a", response_format=constraint, seed=0, n=8, **body
    )
    return reply["choices"]


@pytest.mark.parametrize(
    "constraint",
    [
        {"type": "json", "value": FLAG},
        {"type": "json", "value": json.dumps(FLAG)},
        {"type": "json_object", "value": FLAG},
        {"type": "json_schema", "value": {"name": "flag", "schema": FLAG}},
        {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG, "strict": True}},
        {"type": "json", "value": FLAG | {"x-guidance": {"whitespace_flexible": True}}},
    ],
)
def test_each_spelling_of_a_schema_leaves_no_room_to_ramble(server, constraint):
    for choice in draw(server, constraint, max_tokens=16):
        assert re.fullmatch(r'{"ok": ?(true|false)}', choice["text"])
        assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("pattern", [r"\d{3}/[a-c]+é", " a\n\"b'", r"^(yes|no)$", r"a\/\\"])
def test_regex_holds_with_a_tokenizer_that_drops_spaces(start_server, tiny_pieces, pattern):
    server = start_server(tiny_pieces)
    server.engine.script = None
    messages, constraint = [{"role": "user", "content": "a"}], {"type": "regex", "value": pattern}
    reply = server.ok(
        "/v1/chat/completions", messages=messages, response_format=constraint, seed=0, n=4
    )
    assert all(re.fullmatch(pattern, choice["message"]["content"]) for choice in reply["choices"])


def test_json_object_allows_any_object_and_nothing_else(server):
    for script, status in [('{"a": [1, {"b": null}]}', 200), ("[1]", 424)]:
        server.engine.script = script
        body = {"prompt": "a", "max_tokens": 50, "response_format": {"type": "json_object"}}
        assert server.post("/v1/completions", **body).status_code == status


@pytest.mark.parametrize(
    "constraint",
    [
        {"type": "json_schema", "json_schema": {"name": "flag", **FLAG}},
        {"type": "text", "value": FLAG},
        {"type": "text", "json_schema": {"schema": FLAG}},
    ],
)
def test_a_misplaced_schema_is_refused_rather_than_dropped(server, constraint):
    response = server.post("/v1/completions", prompt="a", response_format=constraint)
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("response_format")


def test_a_finished_text_allows_only_its_end_even_under_ignore_eos(tiny):
    codec = tiny[1]
    guide = codec.grammars.compile("start: /a/", "grammar").start()
    (letter,) = allowed_ids(guide.next_mask(None))
    assert allowed_ids(guide.next_mask(letter)) == allowed_ids(guide.next_mask(EOS)) == [EOS]


def test_a_grammar_is_compiled_once(server):
    draw(server, {"type": "json", "value": FLAG})
    draw(server, {"type": "json", "value": FLAG})
    assert server.engine.requests[0].grammar is server.engine.requests[1].grammar


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "string"}}, "not"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "#"}, "no text matches"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"description": "x" * 200_000}, "200000"),
        ("{oops", "line 1 column 2"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_the_reason(server, schema, words):
    grammar = {"type": "json", "value": schema}
    response = server.post("/generate", inputs="a", parameters={"grammar": grammar})
    assert response.status_code == 422
    assert words in response.json()["error"].partition("`grammar`")[2]


def chain(length):
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)}
    return {"type": "json", "value": {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}}


def test_a_grammar_that_would_crash_or_hold_the_compiler_is_refused(server):
    def send(grammar):
        server.engine.script = "1"
        return server.post("/generate", inputs="a", parameters={"grammar": grammar})

    assert "nests too deeply" in send(chain(3000)).json()["error"]
    assert "to compile" in send({"type": "regex", "value": "a?" * 90_000}).json()["error"]
    assert send({"type": "json", "value": {"enum": list(range(2000))}}).is_success


def test_grammars_can_be_turned_off(start_server):
    server, grammar = start_server(disable_grammar_support=True), {"type": "regex", "value": "a"}
    response = server.post("/generate", inputs="a", parameters={"grammar": grammar})
    assert "--disable-grammar-support" in response.json()["error"]


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]},
        {"properties": {"a": {}}, "anyOf": [{"properties": {"b": {}}}]},
        {"properties": {"a": {}}, "required": ["a", "b"]},
        {"properties": {"a": {}}, "additionalProperties": True},
    ],
)
def test_objects_stay_open_where_the_schema_needs_it(schema):
    jsonschema.validate({"a": 1, "b": 2}, for_generation(schema))
