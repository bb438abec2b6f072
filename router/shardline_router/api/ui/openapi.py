"""The OpenAPI document, derived from the operations and their request types."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from pydantic.json_schema import models_json_schema
from starlette.responses import Response

from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.tgi.routes import DIALECT
from shardline_router.api.ui.examples import EXAMPLES
from shardline_router.api.version import VERSION
from shardline_router.http.wire import json_response

_SCHEMAS = "#/components/schemas/"
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_RESPONSES = {
    "200": {"description": "The reply; server-sent events if the request streams."},
    "4XX": {"description": "A fault in the request, or 429 with Retry-After under overload."},
    "503": {"description": "The server is loading, restarting or draining, or the wait ran out."},
}
_PATH_PARAMETERS = {
    "model": "A name that /v1/models lists.",
    "id": "A response's `id`, or for /debug a reply's `x-request-id` header.",
}
# In the order of the page, each with the start of its "METHOD /path". The rest are _OTHER.
_TAGS = {
    "OpenAI": r"\w+ /v1/(chat|completions|embeddings|models|responses)",
    "Anthropic": r"POST /v1/messages",
    "TGI": r"POST /($|generate|tokenize|chat_tokenize|invocations)",
    "Reranking and classification": r"POST (/v\d)?/(rerank|predict)",
    "KServe": r"\w+ /v2",
    "Pages": r"GET /(ui|docs)",
}
_OTHER = "Operations"


def openapi(operations: Sequence[Operation]) -> dict[str, Any]:
    shapes = dict.fromkeys(shape for operation in operations for shape in operation.bodies)
    _, schemas = models_json_schema(
        [(shape, "validation") for shape in shapes], ref_template=_SCHEMAS + "{model}"
    )
    for schema in schemas["$defs"].values():
        for field in schema["properties"].values():
            _name_bounds(field)
            field.pop("title", None)  # it only repeats the name, and viewers show it in its place
    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        path = operation.path.replace(":path", "")
        paths.setdefault(path, {})[operation.method.lower()] = _describe(operation, path)
    *first, last = _TAGS
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Shardline",
            "version": VERSION,
            "description": "Unknown keys are ignored, and null is the same as leaving a key out.",
        },
        "tags": [{"name": name} for name in (*first, _OTHER, last)],
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _name_bounds(field: dict[str, Any]) -> None:
    """pydantic leaves the bounds of an optional `Integer` under its own names."""
    for rule in (field, *field.get("anyOf", ())):
        for short in _BOUNDS.keys() & rule.keys():
            rule[_BOUNDS[short]] = rule.pop(short)


def _describe(operation: Operation, path: str) -> dict[str, Any]:
    tags = (tag for tag, start in _TAGS.items() if re.match(start, f"{operation.method} {path}"))
    entry: dict[str, Any] = {
        "summary": operation.summary,
        "tags": [next(tags, _OTHER)],
        "responses": _RESPONSES,
    }
    if operation.needs_admin_key:
        entry["security"] = [{"key": []}]
    elif not operation.is_probe:
        entry["security"] = [{}, {"key": []}]  # needed only under --api-key
    if names := re.findall(r"{(\w+)", path):
        text = {"in": "path", "required": True, "schema": {"type": "string"}}
        entry["parameters"] = [
            {"name": name, "description": _PATH_PARAMETERS[name], **text} for name in names
        ]
    if operation.bodies:
        choices = [{"$ref": _SCHEMAS + shape.__name__} for shape in operation.bodies]
        content = {
            "schema": choices[0] if len(choices) == 1 else {"anyOf": choices},
            "examples": {title: {"value": body} for title, body in EXAMPLES.get(path, {}).items()},
        }
        entry["requestBody"] = {"required": True, "content": {"application/json": content}}
    return entry


def operations_for(described: Sequence[Operation]) -> tuple[Operation, ...]:
    document = cache(lambda: openapi(described))

    async def schema(call: Call) -> Response:
        return json_response(await call.registry.workers.off_loop(document, heavy=True))

    return (Operation("GET", "/api-doc/openapi.json", "The OpenAPI document", DIALECT, schema),)
