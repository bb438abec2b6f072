"""The object that asks for structured output: TGI's `grammar` and OpenAI's `response_format`.

TGI's clients send its spelling in both places, so one type reads both.
"""

from typing import Any, Literal

from pydantic import Field

from shardline_router.api.context import schema_rule
from shardline_router.errors import InvalidRequest
from shardline_router.http.body import Fields
from shardline_router.text.grammar import regex_rule

_ANY_OBJECT = {"type": "object"}


class NamedSchema(Fields):
    definition: dict[str, Any] = Field(alias="schema")


class Constraint(Fields):
    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: dict[str, Any] | str | None = Field(None, description="TGI: the schema or the regex.")
    json_schema: NamedSchema | None = Field(None, description="OpenAI: holds the schema.")

    def rule(self, param: str) -> str | None:
        """The body of a grammar rule for the whole output. None if the output is free."""
        if self.type == "text":
            if self.value or self.json_schema:
                raise InvalidRequest(f"`{param}` of type text takes no schema or regex", param)
            return None
        if self.type == "regex":
            if not isinstance(self.value, str) or not self.value:
                raise InvalidRequest(f"`{param}.value` must be a regular expression", param)
            return regex_rule(self.value)
        if self.json_schema is not None:
            return schema_rule(self.json_schema.definition, param)
        if self.type == "json_schema" and isinstance(self.value, dict):
            return schema_rule(self.value.get("schema", self.value), param)
        if self.value is not None:
            return schema_rule(self.value, param)
        if self.type == "json_object":
            return schema_rule(_ANY_OBJECT, param)
        raise InvalidRequest(f"`{param}` needs a schema, in `json_schema` or in `value`", param)
