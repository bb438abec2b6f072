"""The OpenAPI document, which /docs shows."""

import pytest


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
