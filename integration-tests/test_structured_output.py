"""Grammars on real models, with two steps in flight. jsonschema is the judge."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from servers import Server


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "nested": record(pet=record(name={"type": "string", "maxLength": 8}, age=DIGIT)),
    "ref": record(a={"$ref": "#/$defs/point"}, b={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x=DIGIT)}},
    "enum": record(colour={"enum": ["red", "grün", "青", None, 3]}),
    "bounded array": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 4},
    "pattern": record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
}


@pytest.fixture(scope="module")
def gpt2():
    with Server("--model-id", "distilbert/distilgpt2", "--steps-in-flight", 2) as server:
        assert server.client.get("/info").json()["steps_in_flight"] == 2
        yield server


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_hundred_samples_are_valid_or_cut_short(gpt2, name):
    constraint = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMAS[name]}}
    body = {"prompt": "JSON:", "n": 100, "seed": 0, "max_tokens": 32, "response_format": constraint}
    choices = gpt2.client.post("/v1/completions", json=body).json()["choices"]
    finished = [choice["text"] for choice in choices if choice["finish_reason"] != "length"]
    for text in finished:
        jsonschema.validate(json.loads(text), SCHEMAS[name])
    assert len(choices) == 100
    assert len(finished) >= 90
    assert len(set(finished)) > 2


def test_a_model_that_wants_only_newlines_still_closes_its_object(gpt2):
    grammar = {"type": "json", "value": record(ok={"type": "boolean"})}
    parameters = {"grammar": grammar, "max_new_tokens": 100, "details": True}
    reply = gpt2.client.post(
        "/generate", json={"inputs": "\n\n\n\n", "parameters": parameters}
    ).json()
    assert json.loads(reply["generated_text"]).keys() == {"ok"}
    assert reply["details"]["generated_tokens"] < 10


def test_bad_and_good_grammars_leave_a_running_stream_alone(gpt2):
    def generate(**parameters):
        return gpt2.client.post("/generate", json={"inputs": "Once", "parameters": parameters})

    alone = generate(max_new_tokens=60).json()
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(generate, max_new_tokens=60)
        assert generate(grammar={"type": "json", "value": {"type": "banana"}}).status_code == 422
        assert generate(grammar={"type": "regex", "value": "abc"}).json()["generated_text"] == "abc"
    assert beside.result().json() == alone


@pytest.mark.parametrize("limit", range(1, 9))
def test_split_characters_stream_as_they_decode(gpt2, limit):
    body = {"prompt": "🦊猫🦊猫🦊猫🦊猫", "max_tokens": limit, "temperature": 0}
    whole = gpt2.client.post("/v1/completions", json=body).json()["choices"][0]["text"]
    events = gpt2.client.post("/v1/completions", json=body | {"stream": True}).text.split("\n\n")
    assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events[:-2]) == whole
    assert "\ufffd" not in whole[:-1]
