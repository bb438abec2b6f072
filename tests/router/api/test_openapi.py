"""The OpenAPI document, which /docs shows."""

import pytest
from jsonschema import Draft202012Validator

from tests.router.agent_model import call


@pytest.fixture(scope="module")
def document(shared_server):
    return shared_server.http.get("/api-doc/openapi.json").json()


def test_every_field_has_a_description(document):
    fields = {
        f"{shape}.{name}": field.get("description", "")
        for shape, schema in document["components"]["schemas"].items()
        for name, field in schema["properties"].items()
    }
    assert len(fields) > 300
    assert [name for name, text in fields.items() if not text.endswith(".")] == []


def examples(document):
    return {
        path: operations["post"]["requestBody"]["content"]["application/json"]
        for path, operations in document["paths"].items()
        if "requestBody" in operations.get("post", {})
    }


def test_every_body_has_an_example_that_its_schema_allows(document):
    for path, content in examples(document).items():
        validator = Draft202012Validator(content["schema"] | {"components": document["components"]})
        assert content["examples"], path
        for example in content["examples"].values():
            validator.validate(example["value"])


def test_a_generator_answers_the_examples(document, agent):
    scripts = {
        "JSON that matches a schema": '{"city": "Paris"}',
        "A call to a tool": call("get_weather", city="Paris"),
    }
    statuses = {}
    for path, content in examples(document).items():
        for title, example in content["examples"].items():
            agent.engine.script = scripts.get(title, "Paris")
            response = agent.http.post(path.format(model="tiny"), json=example["value"])
            statuses[path, title] = response.status_code
    refused = {path: status for (path, _), status in statuses.items() if status != 200}
    need_an_encoder = ["/v1/embeddings", "/rerank", "/v1/rerank", "/v2/rerank", "/predict"]
    assert refused == dict.fromkeys(need_an_encoder, 404)
