"""Prepares a client's JSON Schema for generation."""

import copy
import json
from collections.abc import Iterator
from typing import Any

# At most one space after a separator, and none elsewhere: a model that may write whitespace
# without end sometimes does.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties")
_OPEN_KEYWORDS = frozenset({"additionalProperties", "patternProperties", "minProperties"})


def as_rule(schema: dict[str, Any], strict: bool = True) -> str:
    return f"%json {json.dumps(for_generation(schema, strict))}"


def for_generation(schema: dict[str, Any], strict: bool = True) -> dict[str, Any]:
    """A schema that allows a subset of what `schema` does, without the room to ramble.

    An object that lists its properties gets no others, unless it asks for them. Where schemas are
    intersected or must exclude each other that could change the meaning, so it is not done.
    Unless `strict`, llguidance skips the keywords and formats that it does not know.
    """
    schema = copy.deepcopy(schema)
    nodes = list(_subschemas(schema))
    if not any(map(_combines, nodes)):
        for node in filter(_lists_all_properties, nodes):
            node["additionalProperties"] = False
    return schema | {"x-guidance": _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}}


def _subschemas(node: object) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for keyword in SCHEMA_LISTS:
            yield from _subschemas(node.get(keyword))
        for keyword in SCHEMA_MAPS:
            if isinstance(children := node.get(keyword), dict):
                yield from _subschemas(list(children.values()))


def _combines(node: dict[str, Any]) -> bool:
    if "allOf" in node or "oneOf" in node:
        return True
    is_object = not node.keys().isdisjoint({"properties", "required", *_OPEN_KEYWORDS})
    return is_object and not node.keys().isdisjoint({"$ref", "anyOf", "enum", "const"})


def _lists_all_properties(node: dict[str, Any]) -> bool:
    properties, required = node.get("properties"), node.get("required", [])
    return (
        isinstance(properties, dict)
        and bool(properties)  # an empty list of them is how people write "any object"
        and isinstance(required, list)
        and _OPEN_KEYWORDS.isdisjoint(node)
        and all(isinstance(name, str) and name in properties for name in required)
    )
