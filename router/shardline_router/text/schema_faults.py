"""The parts of a JSON Schema that llguidance cannot enforce: where they are, and the rest.

llguidance is asked about each subschema by itself, so nothing here lists what it supports.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

from shardline_router.text import trial
from shardline_router.text.schemas import SCHEMA_LISTS, SCHEMA_MAPS, as_rule

Schema = dict[str, Any]

_MOST_CHARACTERS = 190_000  # leaves room for other rules under the bound on a whole grammar
_MOST_PROBES = 2000  # for one schema, at about a millisecond each
_MANY = 500  # properties or choices; the cost of compiling grows with their square
_ANNOTATIONS = ("description", "title", "default", "examples", "$comment")
_UNIONS = ("anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions")
_COSTLY = ("allOf", "pattern", "patternProperties", "multipleOf")


class Fault(NamedTuple):
    place: str  # such as `properties.to.pattern`; empty for the schema as a whole
    reason: str


def find_fault(schema: Schema) -> Fault | None:
    """What keeps a strict schema from compiling."""
    if not (reason := trial.fault(f"start: {as_rule(schema)}")):
        return None
    return _located(json.dumps(schema), reason)


@lru_cache(64)
def _located(text: str, reason: str) -> Fault:
    schema = json.loads(text)
    nodes = list(_walk(schema))
    if reason in (trial.TOO_DEEP, trial.TOO_SLOW):
        place, widest = max(nodes, key=lambda each: _width(each[1]))
        if (count := _width(widest)) > 2 * _MANY:
            return Fault(f"{place}.properties"[1:], f"{count} properties are too many to compile")
        return Fault("", reason)
    probes, names = _Probes(strict=True), _names(schema)
    faults = []
    for place, node in nodes:
        if "$ref" in node and not _resolves(node["$ref"], schema, names):
            faults.append(Fault(f"{place}.$ref"[1:], reason))
        faults += [Fault(f"{place}.{key}"[1:], why) for key, why in probes.refused(node).items()]
    if faults:  # llguidance lets some pass, such as an optional property that nothing matches
        return next((fault for fault in faults if fault.reason == reason), faults[0])
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    for place, node in reversed(nodes):
        unions = [key for key in _UNIONS if key in node]
        if unions and (why := probes.fault(definitions | node)):
            return Fault(f"{place}.{unions[0]}"[1:], why)
    return Fault("", reason)


def lenient_rule(schema: Schema) -> str:
    """A rule that compiles, whatever the schema holds, and enforces as much of it as it can."""
    text = json.dumps(schema)
    return _cached_rule(text) if len(text) <= _MOST_CHARACTERS else _first_that_compiles(text)


def _first_that_compiles(text: str) -> str:
    for schema in _ever_looser(json.loads(text)):
        rule = as_rule(schema, strict=False)
        if len(rule) <= _MOST_CHARACTERS and not trial.fault(f"start: {rule}"):
            return rule
    return as_rule({}, strict=False)


_cached_rule = lru_cache(256)(_first_that_compiles)


def _ever_looser(schema: Schema) -> Iterator[Schema]:
    probes, names = _Probes(strict=False), _names(schema)
    for _, node in _walk(schema):
        _tidy(node)
        if "$ref" in node and not _resolves(node["$ref"], schema, names):
            del node["$ref"]
        for keyword in probes.refused(node):
            _drop(node, keyword)
    yield schema
    # What is left is too large, or its parts contradict each other.
    for _, node in _walk(schema):
        if _width(node) > _MANY:
            _keep_some_properties(node)
    yield schema
    for _, node in _walk(schema):
        is_long = isinstance(node.get("enum"), list) and len(node["enum"]) > _MANY
        for keyword in node.keys() & {*_COSTLY, *["enum"] * is_long}:
            _drop(node, keyword)
    yield schema
    for depth in (3, 1, 0):
        yield _outline(schema, depth)


class _Probes:
    """Small trials, in this process. One that is too large or one too many counts as passed."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._faults: dict[str, str] = {}

    def fault(self, schema: Schema) -> str:
        if len(self._faults) >= _MOST_PROBES:
            return ""
        lark = f"start: {as_rule(schema, self._strict)}"
        if lark not in self._faults:
            self._faults[lark] = trial.fault(lark) if len(lark) <= trial.SAFE_CHARACTERS else ""
        return self._faults[lark]

    def refused(self, node: Schema) -> dict[str, str]:
        """The node's own keywords that cannot join those before them, and why."""
        own = _own(node)
        if len(json.dumps(own)) < trial.SAFE_CHARACTERS // 2 and not self.fault(own):
            return {}
        first = ("type", "properties", "required")
        kept: Schema = {}
        refused = {}
        for key in sorted(own, key=lambda key: first.index(key) if key in first else len(first)):
            if len(self._faults) >= _MOST_PROBES:
                break
            if why := self.fault(kept | {key: own[key]}):
                refused[key] = why
            elif len(json.dumps(own[key])) < trial.SAFE_CHARACTERS // 4:
                kept[key] = own[key]
        return refused


def _own(node: Schema) -> Schema:
    """The node with every subschema allowing anything."""

    def blank(value: object) -> object:
        return {} if isinstance(value, dict) else value

    own: Schema = {}
    for key, value in node.items():
        if key in (*_ANNOTATIONS, *_DEFINITIONS, "$ref") or (key in _UNIONS and _is_filled(value)):
            continue
        if key in SCHEMA_MAPS and isinstance(value, dict):
            value = {name: blank(child) for name, child in value.items()}
        elif key in SCHEMA_LISTS:
            value = list(map(blank, value)) if isinstance(value, list) else blank(value)
        own[key] = value
    return own


def _tidy(node: Schema) -> None:
    """Drop the annotations, and let what is no schema, where one belongs, allow anything."""

    def as_schema(value: object) -> object:
        return value if isinstance(value, dict | bool) else {}

    for key, value in list(node.items()):
        if key in _ANNOTATIONS or (key in _DEFINITIONS and not isinstance(value, dict)):
            del node[key]
        elif key in SCHEMA_MAPS and isinstance(value, dict):
            node[key] = {name: as_schema(child) for name, child in value.items()}
        elif key in SCHEMA_LISTS and isinstance(value, list):
            node[key] = list(map(as_schema, value))


def _drop(node: Schema, keyword: str) -> None:
    del node[keyword]
    if keyword in ("properties", "patternProperties"):  # or the keys that it allowed are forbidden
        node["additionalProperties"] = True


def _keep_some_properties(node: Schema) -> None:
    """The required ones first. The others may follow, with any value."""
    properties, required = node["properties"], _required(node)
    kept = set(sorted(properties, key=lambda name: name not in required)[:_MANY])
    node["properties"] = {name: child for name, child in properties.items() if name in kept}
    node["required"] = [name for name in node["properties"] if name in required]
    node["additionalProperties"] = True


def _outline(node: object, depth: int) -> Schema:
    """Only types and names, down to `depth`."""
    if not isinstance(node, dict):
        return {}
    outline = {"type": node["type"]} if "type" in node else {}
    if depth and _width(node):
        children, required = node["properties"], _required(node)
        outline["properties"] = {name: _outline(children[name], depth - 1) for name in children}
        outline["required"] = [name for name in children if name in required]
        if node.get("additionalProperties", False) is not False:
            outline["additionalProperties"] = True
    if depth and "items" in node:
        outline["items"] = _outline(node["items"], depth - 1)
    return outline


def _walk(root: Schema) -> Iterator[tuple[str, Schema]]:
    """Each subschema once, with its path. The caller may change the one that it holds."""
    pending: list[tuple[str, object]] = [("", root)]
    seen = set()
    for place, node in pending:
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        yield place, node
        for key, value in node.items():
            if key in SCHEMA_MAPS and isinstance(value, dict):
                pending += [(f"{place}.{key}.{name[:40]}", child) for name, child in value.items()]
            elif key in SCHEMA_LISTS and isinstance(value, list):
                pending += [(f"{place}.{key}[{n}]", child) for n, child in enumerate(value)]
            elif key in SCHEMA_LISTS:
                pending.append((f"{place}.{key}", value))
            elif key == "$ref" and isinstance(value, str):
                pending.append((value[1:200].replace("/", "."), _target(value, root)))


def _target(reference: str, root: Schema) -> object:
    """What a JSON Pointer into this document leads to, or None."""
    head, *steps = unquote(reference).split("/")
    target: Any = root
    with suppress(LookupError, TypeError, ValueError):
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
        return target if head == "#" else None
    return None


def _names(root: Schema) -> set[str]:
    """What a reference can say besides a pointer."""
    prefixes = {"$id": "", "$anchor": "#"}
    return {
        f"{prefixes[key]}{node[key]}" for _, node in _walk(root) for key in node.keys() & prefixes
    }


def _resolves(reference: object, root: Schema, names: set[str]) -> bool:
    """Whether it leads to a schema in this document, and not round a circle of references."""
    for _ in range(32):
        if not isinstance(reference, str):
            return False
        if reference in names or reference.partition("#")[0] in names:
            return True
        target = _target(reference, root)
        if not isinstance(target, dict) or "$ref" not in target:
            return isinstance(target, dict | bool)
        reference = target["$ref"]
    return False


def _is_filled(value: object) -> bool:
    return isinstance(value, list) and bool(value)


def _width(node: Schema) -> int:
    properties = node.get("properties")
    return len(properties) if isinstance(properties, dict) else 0


def _required(node: Schema) -> set[str]:
    names = node.get("required")
    return {name for name in names if isinstance(name, str)} if isinstance(names, list) else set()
