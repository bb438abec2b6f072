"""What a tool's schema says of its arguments, which the grammar and the parser must agree on."""

from typing import Any

from shardline_router.chat.conversation import INPUT, CustomTool, Json, Tool
from shardline_router.chat.forms import Pairs

ALL_TYPES = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
_STRING_LIMITS = ("pattern", "format", "minLength", "maxLength")
_KEYWORDS = frozenset(
    {"type", "enum", "const", "anyOf", "oneOf", "allOf", "not", "if", "$ref", *_STRING_LIMITS}
    | {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties", "unevaluatedProperties", "dependencies"}
    | {"dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"}
    | {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"}
    | {"unevaluatedItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
    | {"multipleOf"}
)
_MOST_BRANCHES = 256


def keywords(node: Json) -> set[str]:
    """Those that constrain a value."""
    return node.keys() & _KEYWORDS


def schema_of(tool: Tool) -> Json:
    if isinstance(tool, CustomTool):
        return {"type": "object", "properties": {INPUT: {"type": "string"}}, "required": [INPUT]}
    return tool.parameters


class Parameters:
    """Takes any JSON for a schema: what makes no sense in it allows everything."""

    def __init__(self, tool: Tool) -> None:
        self.root = schema_of(tool)
        self.is_strict = isinstance(tool, CustomTool) or tool.strict
        self._inners: dict[int, tuple[Json, list[Any]]] = {}  # holds the node, to keep its id

    def branches(self, node: object) -> list[Json]:
        """The schemas of which a value has to match one, with references followed."""
        found: list[Json] = []
        pending = [node]
        for _ in range(_MOST_BRANCHES):
            node = pending.pop()
            inner = self._inner(node) if isinstance(node, dict) else [{}]
            if inner:
                pending += reversed(inner)
            elif isinstance(node, dict):
                found.append(node)
            if not pending:
                return found
        # It refers to itself, or is huge.
        return [node] if self.is_strict and isinstance(node, dict) else [{}]

    def _inner(self, node: Json) -> list[Any]:
        """The same objects each time, so that their rules can be shared."""
        if id(node) not in self._inners:
            self._inners[id(node)] = node, self._unfold(node)
        return self._inners[id(node)][1]

    def _unfold(self, node: Json) -> list[Any]:
        if node.get("nullable") is True and not self.is_strict:  # OpenAPI's keyword
            return [node | {"nullable": False}, {"type": "null"}]
        used = keywords(node)
        if used == {"$ref"}:
            target: Any = self.root
            head, *steps = str(node["$ref"]).split("/")
            for step in steps:
                target = target.get(step) if isinstance(target, dict) else None
            return [target] if head == "#" and isinstance(target, dict) else []
        unions = ["anyOf"] if self.is_strict else ["anyOf", "oneOf"]
        for keyword in [*unions, "allOf"]:
            options = node[keyword] if used == {keyword} else None
            if isinstance(options, list) and (keyword != "allOf" or len(options) == 1):
                return options if all(isinstance(option, dict) for option in options) else []
        kinds = node.get("type")
        if isinstance(kinds, list) and used.isdisjoint({"enum", "const"}):
            scalar = {key: node[key] for key in node if key not in ("properties", "items")}
            return [
                (node if kind in ("object", "array") else scalar) | {"type": kind}
                for kind in kinds
                if isinstance(kind, str)
            ]
        return []

    def top(self) -> Json:
        """The schema of the arguments as a whole."""
        branches = self.branches({key: v for key, v in self.root.items() if key != "type"})
        return (branches[0] if len(branches) == 1 else self.root) | {"type": "object"}

    def of(self, key: str) -> object:
        top = self.top()
        properties = top.get("properties")
        known = properties if isinstance(properties, dict) else {}
        return known.get(key, top.get("additionalProperties"))

    def types(self, node: object) -> frozenset[str]:
        return frozenset().union(*map(types_of, self.branches(node)))

    def has_raw_strings(self, node: object, pairs: Pairs | None) -> bool:
        """Whether a string is written unescaped. Strict limits need it written as JSON."""
        if pairs is None or pairs.quote is None:
            return False
        branches = self.branches(node)
        # Where a string is free, so is whatever else its text may be read as.
        is_simple = all(keywords(branch) <= {"type", "enum", "const"} for branch in branches)
        return "string" in self.types(node) and (is_simple or not self.is_strict)

    def admits(self, node: object, value: object) -> bool:
        """By its type, and by the choices if there are any."""
        return any(
            type_of(value) in types_of(branch) and value in (choices(branch) or [value])
            for branch in self.branches(node)
        )


def choices(node: Json) -> list[Any] | None:
    values = [node["const"]] if "const" in node else node.get("enum")
    return values if isinstance(values, list) and values else None


def types_of(node: Json) -> frozenset[str]:
    if values := choices(node):
        return frozenset(map(type_of, values))
    kind = node.get("type")
    if kind == "number":
        return frozenset({"number", "integer"})
    return frozenset({kind}) if isinstance(kind, str) and kind in ALL_TYPES else ALL_TYPES


def type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    return "null" if value is None else names.get(type(value), "object")
