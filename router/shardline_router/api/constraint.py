"""The object that asks for structured output: TGI's `grammar` and OpenAI's `response_format`.

TGI's clients send its spelling in both places, so one type reads both.
"""

from typing import Any, Literal

from pydantic import Field

from shardline_router.api.context import Context, check_grammar_size, refuse_if
from shardline_router.errors import InvalidRequest
from shardline_router.http.body import Fields, given, parse_json
from shardline_router.request import Grammar
from shardline_router.text.grammar import json_rule, regex_rule
from shardline_router.text.schema_faults import find_fault


class NamedSchema(Fields):
    definition: dict[str, Any] = Field(
        alias="schema", description="The JSON Schema that the output must match."
    )
    strict: bool = Field(True, description="If false, what cannot be enforced is skipped.")


class Constraint(Fields):
    type: Literal["text", "json", "json_object", "json_schema", "regex"] = Field(
        description="The kind of output. `text` is unconstrained."
    )
    value: dict[str, Any] | str | None = Field(None, description="TGI: the schema or the regex.")
    json_schema: NamedSchema | None = Field(None, description="OpenAI: holds the schema.")
    definition: dict[str, Any] | None = Field(
        None, alias="schema", description="llama.cpp: the schema."
    )
    strict: bool = Field(True, description="As in `json_schema`.")

    def rule(self, param: str) -> str | None:
        if self.type == "text":
            content = self.value or self.json_schema or self.definition
            refuse_if(content, param, "of type text takes no schema or regex")
            return None
        if self.type == "regex":
            if not isinstance(self.value, str) or not self.value:
                raise InvalidRequest(f"`{param}.value` must be a regular expression", param)
            return regex_rule(self.value)
        schema, strict = self._schema(param)
        return schema_rule(schema, param, strict and self.strict)

    def grammar(self, context: Context, param: str) -> Grammar | None:
        if self.type != "text":  # before the rule, whose making tries it out
            context.check_grammars_are_on(param)
        rule = self.rule(param)
        return context.grammar(f"start: {rule}", param) if rule else None

    def _schema(self, param: str) -> tuple[object, bool]:
        """The schema, and whether the object that holds it lets it be strict."""
        if self.json_schema is not None:
            return self.json_schema.definition, self.json_schema.strict
        if self.type == "json_schema" and isinstance(self.value, dict):
            return self.value.get("schema", self.value), self.value.get("strict") is not False
        if self.value is not None:
            return self.value, True
        if self.definition is not None:
            return self.definition, True
        if self.type == "json_object":
            return {"type": "object"}, True
        raise InvalidRequest(f"`{param}` needs a schema, in `json_schema` or in `value`", param)


def schema_rule(schema: object, param: str, strict: bool = True) -> str:
    """For a schema, or a string that holds one. Blocks."""
    if isinstance(schema, str):
        try:
            schema = parse_json(schema.encode())
        except ValueError as error:
            raise InvalidRequest(f"cannot read `{param}` as JSON: {error}", param) from None
    if not isinstance(schema, dict):
        raise InvalidRequest(f"`{param}` must be a JSON Schema object. {given(schema)}", param)
    rule = json_rule(schema, strict)
    check_grammar_size(rule, param)
    if strict and (fault := find_fault(schema)):
        place = fault.place and f" at `{fault.place}`"
        raise InvalidRequest(f"`{param}` cannot be enforced{place}: {fault.reason}", param)
    return rule
