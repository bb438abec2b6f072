"""Schemas that cannot be enforced in full: loosened if they may be, and else refused by place."""

import json
import random

import jsonschema
import pytest
from llguidance import LLTokenizer

from shardline_router.text.grammar import json_rule
from shardline_router.text.trial import start_matcher

BYTES = LLTokenizer("byte")
EMAIL = {"type": "string", "pattern": r"^(?!\.)[a-z.]+@[a-z.]+$", "maxLength": 5}


def allows(schema, value):
    matcher = start_matcher(BYTES, f"start: {json_rule(schema, strict=False)}")
    assert not matcher.is_error()
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


def beside_a_digit(node):
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    return {"type": "object", "properties": {"a": node, "n": digit}, "required": ["a", "n"]}


def flat(count):
    return {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(count)}}


def complete(server, schema, **strictness):
    server.engine.script = None
    constraint = {"type": "json_schema", "json_schema": {"schema": schema, **strictness}}
    return server.post("/v1/completions", prompt="a", response_format=constraint, max_tokens=200)


@pytest.mark.parametrize(
    ("node", "good", "bad"),
    [
        (EMAIL, "a@b", "abc@def"),
        ({"type": "array", "uniqueItems": True, "items": {"type": "null"}}, [None], [1]),
        ({"type": "string", "format": "colour"}, "red", 1),
        ({"type": "string", "$ref": "other.json#/a"}, "x", 1),
        ({"type": "string", "$ref": "#/$defs/absent"}, "x", 1),
        ({"type": "string", "$ref": "#/properties/a"}, "x", 1),
        ({"type": "str", "enum": ["x"]}, "x", "y"),
        ({"type": "string", "enum": []}, "x", 1),
        ({"type": "string", "minLength": "2", "maxLength": 1}, "x", "xx"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, 5, "x"),
        ({"type": "object", "properties": {"b": "string"}, "required": "b"}, {"b": 1}, {"c": 1}),
        ({"type": "object", "patternProperties": {"(?=b)": {}}}, {"b": 1}, 1),
        ({"anyOf": [EMAIL, {"type": "null"}]}, "a@b", 1),
        ({"type": "string", "allOf": [{"minLength": 3}, {"maxLength": 1}]}, "x", 1),
        ({"type": "string", "description": "x" * 300_000}, "x", 1),
        ({"type": "string", "enum": [f"choice {n}" for n in range(20_000)]}, "choice 7", 1),
        (flat(5000), {"p1": 1, "p4999": 2}, {"p1": "x"}),
    ],
)
def test_the_rest_of_a_lenient_schema_is_enforced(node, good, bad):
    schema = beside_a_digit(node)
    assert allows(schema, {"a": good, "n": 1})
    assert not allows(schema, {"a": bad, "n": 1})
    assert not allows(schema, {"a": good, "n": 10})


def test_a_thousand_optional_properties_can_be_generated(server):
    server.engine.script = '{"p1": 1, "p999": 2}'
    constraint = {"type": "json", "value": flat(1000)}
    reply = server.ok("/v1/completions", prompt="a", response_format=constraint, max_tokens=50)
    assert reply["choices"][0]["text"] == server.engine.script


def test_references_that_work_are_kept_wherever_they_point():
    schema = beside_a_digit({"$ref": "#/components/a~1b"}) | {"components": {"a/b": EMAIL}}
    assert allows(schema, {"a": "a@b", "n": 1})
    assert not allows(schema, {"a": "abc@def", "n": 1})
    schema = beside_a_digit({"$ref": "#it"}) | {"$defs": {"b": EMAIL | {"$anchor": "it"}}}
    assert not allows(schema, {"a": "abc@def", "n": 1})


def test_any_json_is_a_lenient_schema():
    rng = random.Random(0)
    keywords = [*jsonschema.Draft202012Validator.VALIDATORS, "$defs", "$id", "$schema", "$anchor"]
    keywords += ["type", "properties", "required", "$ref", "x-guidance"] * 3
    leaves = [None, True, False, -1, 2, 0.5, 10**30, "", "#", "(", "#/$defs/type", "object", [], {}]

    def junk(depth):
        if depth == 0 or (depth < 3 and rng.random() < 0.5):
            return rng.choice(leaves)
        if depth < 3 and rng.random() < 0.3:
            return [junk(depth - 1) for _ in range(2)]
        return {rng.choice(keywords): junk(depth - 1) for _ in range(4)}

    for _ in range(100):
        schema = junk(3)
        lark = f"start: {json_rule(schema, strict=False)}"
        assert not start_matcher(BYTES, lark).is_error(), schema


def test_response_format_is_lenient_only_if_it_says_so(server):
    schema = {"type": "array", "uniqueItems": True, "items": {"enum": [1, 2]}, "maxItems": 1}
    reply = complete(server, schema, strict=False).json()
    jsonschema.validate(json.loads(reply["choices"][0]["text"]), schema)
    assert complete(server, schema).status_code == 400
    assert complete(server, schema, strict=True).status_code == 400


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (EMAIL, "at `properties.a.pattern`: "),
        ({"items": {"uniqueItems": True}}, "at `properties.a.items.uniqueItems`: "),
        ({"anyOf": [{}, {"format": "colour"}]}, "at `properties.a.anyOf[1].format`: "),
        ({"$ref": "#/$defs/absent"}, "at `properties.a.$ref`: "),
        ({"type": "str"}, "at `properties.a.type`: "),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "at `properties.a.maximum`: "),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "at `properties.a.oneOf`: "),
        (flat(5000), "at `properties.a.properties`: 5000 properties are too many"),
    ],
)
def test_an_error_in_a_strict_schema_names_the_place(server, node, words):
    assert words in complete(server, beside_a_digit(node)).json()["error"]["message"]
