"""The fields in which vLLM's, SGLang's and llama.cpp's clients ask for structured output."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, model_validator

from shardline_router.api.constraint import Constraint, schema_rule
from shardline_router.api.context import check_grammar_size, refuse_if
from shardline_router.errors import InvalidRequest
from shardline_router.http.body import Fields, Items
from shardline_router.text import gbnf, trial
from shardline_router.text.grammar import choice_rule, regex_rule

Schema = Annotated[dict[str, Any] | str | None, Field(description="A JSON Schema, or its text.")]
Regex = Annotated[str | None, Field(description="A regular expression for the whole output.")]
Choices = Annotated[Items[str] | None, Field(description="The output is one of these.")]
GrammarText = Annotated[str | None, Field(description="A grammar in GBNF or Lark.")]


def _checked(lark: str, param: str) -> None:
    check_grammar_size(lark, param)
    reason = trial.fault(lark)
    refuse_if(reason, param, f"cannot be enforced: {reason}")


def _as_rule(write: Callable[[Any], str], value: object, param: str) -> str:
    rule = write(value)
    _checked(f"start: {rule}", param)
    return rule


def _grammar_rule(text: str | Constraint, param: str) -> str | None:
    if isinstance(text, Constraint):
        return text.rule(param)
    check_grammar_size(text, param)
    try:
        lark = gbnf.as_lark(text)
    except ValueError as error:
        raise InvalidRequest(f"cannot read `{param}` as a grammar: {error}", param) from None
    _checked(lark, param)  # by itself, so that no part of it can close the braces
    return f"%lark {{\n{lark}\n}}"


# From a field's value and its name, to the body of a rule.
_RULES: dict[str, Callable[[Any, str], str | None]] = {
    **dict.fromkeys(("guided_json", "json_schema", "json"), schema_rule),
    **dict.fromkeys(("guided_regex", "regex"), partial(_as_rule, regex_rule)),
    **dict.fromkeys(("guided_choice", "choice"), partial(_as_rule, choice_rule)),
    **dict.fromkeys(("guided_grammar", "ebnf", "grammar"), _grammar_rule),
    "json_object": lambda _, param: schema_rule({"type": "object"}, param),
}
_NEUTRAL: tuple[object, ...] = (None, "", [], False)  # but {} is a schema, which any JSON matches


class StructuredOutputs(Fields):
    definition: Schema = Field(None, alias="json")
    regex: Regex = None
    choice: Choices = None
    grammar: GrammarText = None
    json_object: bool = Field(False, description="The output is any JSON object.")
    structural_tag: Any = Field(None, description="Refused.")
    whitespace_pattern: str | None = Field(None, description="Refused.")

    @model_validator(mode="after")
    def _refuse(self) -> Self:
        for name in ("structural_tag", "whitespace_pattern"):
            refuse_if(getattr(self, name), f"structured_outputs.{name}", "is not supported")
        return self


class _PeerConstraint(Constraint):
    """Stands in for `response_format`, and blames the field that the client sent."""

    _rules: dict[str, Callable[[str], str | None]] = PrivateAttr()

    def rule(self, param: str) -> str | None:
        (first, rule), *others = [(name, write(name)) for name, write in self._rules.items()]
        for name, other in others:  # some clients send one constraint in each server's spelling
            refuse_if(other != rule, name, f"cannot be combined with `{first}`")
        return rule


class ConstraintFields(Fields):
    """After validation, `response_format` stands for whichever of these was sent."""

    response_format: Constraint | None = Field(
        None, description="Hold the output to JSON, a schema or a regex."
    )
    structured_outputs: StructuredOutputs | None = Field(
        None, description="vLLM's form of `response_format`."
    )
    guided_json: Schema = None
    guided_regex: Regex = None
    guided_choice: Choices = None
    guided_grammar: GrammarText = None
    json_schema: Schema = None
    regex: Regex = None
    ebnf: GrammarText = None
    grammar: str | Constraint | None = Field(None, description="GBNF, Lark, or TGI's object.")

    @model_validator(mode="after")
    def _as_response_format(self) -> Self:
        if self.model_fields_set.isdisjoint({*_RULES, "structured_outputs"}):
            return self
        asked = list(_asked(self, ""))
        if self.structured_outputs:
            asked += _asked(self.structured_outputs, "structured_outputs.")
        if not asked:
            return self
        rules: dict[str, Callable[[str], str | None]] = {
            param: partial(_RULES[name], value) for param, name, value in asked
        }
        own, has_schema = self.response_format, any(_RULES[a[1]] is schema_rule for a in asked)
        # Beside a schema, a bare json_object adds nothing.
        idle = ("text", "json_object") if has_schema else ("text",)
        if own and (own.type not in idle or own.value or own.json_schema or own.definition):
            rules["response_format"] = own.rule
        self.response_format = constraint = _PeerConstraint.model_validate({"type": "json"})
        constraint._rules = rules
        return self


def _asked(fields: Fields, prefix: str) -> Iterator[tuple[str, str, object]]:
    """The path, the name and the value of each constraint."""
    for attribute, field in type(fields).model_fields.items():
        name, value = field.alias or attribute, getattr(fields, attribute)
        if name in _RULES and value not in _NEUTRAL:
            yield prefix + name, name, value
