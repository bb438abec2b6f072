"""The OpenAPI document, derived from the request types, and a page that shows it."""

import json
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader
from pydantic.json_schema import models_json_schema
from starlette.responses import HTMLResponse, Response

from shardline_router.api.endpoint import Call, Operation
from shardline_router.api.tgi.routes import DIALECT
from shardline_router.api.version import VERSION
from shardline_router.http.wire import json_response

_SCHEMAS = "#/components/schemas/"
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_RESPONSES = {
    "200": {"description": "The reply; server-sent events if the request streams."},
    "4XX": {"description": "A fault in the request, or 429 with Retry-After under overload."},
    "503": {"description": "The server is loading, restarting or draining, or the wait ran out."},
}


def openapi(operations: Sequence[Operation]) -> dict[str, Any]:
    shapes = dict.fromkeys(shape for operation in operations for shape in operation.bodies)
    _, schemas = models_json_schema(
        [(shape, "validation") for shape in shapes], ref_template=_SCHEMAS + "{model}"
    )
    for schema in schemas["$defs"].values():
        for field in schema["properties"].values():
            _name_bounds(field)
    paths: dict[str, dict[str, Any]] = {}
    for operation in operations:
        path = operation.path.replace(":path", "")
        paths.setdefault(path, {})[operation.method.lower()] = _describe(operation)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Shardline",
            "version": VERSION,
            "description": "Unknown keys are ignored, and null is the same as leaving a key out.",
        },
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


def _describe(operation: Operation) -> dict[str, Any]:
    entry: dict[str, Any] = {"summary": operation.summary, "responses": _RESPONSES}
    if operation.needs_admin_key:
        entry["security"] = [{"key": []}]
    elif not operation.is_probe:
        entry["security"] = [{}, {"key": []}]  # needed only under --api-key
    if names := re.findall(r"{(\w+)", operation.path):
        entry["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ]
    if operation.bodies:
        choices = [{"$ref": _SCHEMAS + shape.__name__} for shape in operation.bodies]
        schema = choices[0] if len(choices) == 1 else {"anyOf": choices}
        entry["requestBody"] = {
            "required": True,
            "content": {"application/json": {"schema": schema}},
        }
    return entry


def _page(document: dict[str, Any]) -> str:
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    pages.filters["json"] = json.dumps
    return pages.get_template("docs.html").render(document)


def operations_for(described: Sequence[Operation]) -> tuple[Operation, ...]:
    document = cache(lambda: openapi(described))
    html = cache(lambda: _page(document()))

    async def schema(call: Call) -> Response:
        return json_response(await call.registry.workers.off_loop(document, heavy=True))

    async def page(call: Call) -> Response:
        return HTMLResponse(await call.registry.workers.off_loop(html, heavy=True))

    return (
        Operation("GET", "/api-doc/openapi.json", "The OpenAPI document", DIALECT, schema),
        Operation("GET", "/docs", "The OpenAPI document as a page", DIALECT, page),
    )
