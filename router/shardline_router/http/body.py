"""From bytes to a typed body: tolerant of how it was sent, exact about what it says."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json

from shardline_router.errors import InvalidRequest
from shardline_router.http import bounds
from shardline_router.http.wire import HttpError

T = TypeVar("T")
FieldsT = TypeVar("FieldsT", bound="Fields")


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole)]  # 16.0 is 16
Items = Annotated[
    list[T], Field(fail_fast=True)
]  # one bad item is one error, in a list of any size
StopString = Annotated[str, Field(min_length=1, max_length=bounds.STOP_CHARACTERS)]
RepetitionPenalty = Annotated[float, Field(ge=1 / bounds.SCALE, le=bounds.SCALE)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Fields(BaseModel):
    """A JSON object in a request. Unknown keys are ignored, and null is the same as absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


class Scheduling(Fields):
    """The fields that every dialect adds to its own."""

    priority: Integer = Field(
        0, ge=-bounds.PRIORITY, le=bounds.PRIORITY, description="Lower is served sooner."
    )
    cache_salt: str = Field(
        "",
        max_length=bounds.CACHE_SALT_CHARACTERS,
        description="Only requests with the same salt share cached prefixes.",
    )


def parse_json(raw: bytes) -> Any:
    """Raises ValueError, with the position, for anything but JSON of a bounded depth."""
    if (encoding := json.detect_encoding(raw)) != "utf-8":  # as Windows PowerShell saves a file
        raw = raw.decode(encoding).encode()
    try:
        value = from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" not in str(error):
            raise
    else:
        if not _is_too_deep(value):
            return value
    raise ValueError(f"it is nested more than {bounds.JSON_DEPTH} levels deep")


def _is_too_deep(value: object) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(bounds.JSON_DEPTH):
        if not level:
            break
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if type(child) in (dict, list)
        ]
    return bool(level)


def parse_object(raw: bytes) -> dict[str, Any]:
    try:
        value = parse_json(raw)
    except ValueError as error:
        raise HttpError(400, "invalid_json", f"cannot read the body as JSON: {error}") from None
    if not isinstance(value, dict):
        raise HttpError(400, "invalid_json", f"the body must be a JSON object. {given(value)}")
    return value


def validate(shape: type[FieldsT], data: dict[str, Any]) -> FieldsT:
    try:
        return shape.model_validate(data)
    except ValidationError as failure:
        errors = failure.errors(include_url=False)
    # A union reports every branch. The one that got furthest is the one that the client meant.
    located = [(_path(error, data), error) for error in errors]
    path, error = max(located, key=_progress)
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in path)[1:]
    if error["type"] == "missing":
        raise InvalidRequest(f"`{field}` is required", field)
    rules = [_rule(error)]
    if _is_type_error(error):
        rules = list(dict.fromkeys(_rule(other) for place, other in located if place == path))
    rule = " or ".join([rules[0], *(other.removeprefix("must be ") for other in rules[1:])])
    raise InvalidRequest(f"`{field}` {rule}. {given(error['input'])}", field)


def given(value: object) -> str:
    """A short account of a client's value, to end an error message."""
    if isinstance(value, list):
        return f"Given: a list of {len(value)}"
    if isinstance(value, dict):
        return f"Given: an object with {len(value)} keys"
    if isinstance(value, str) and len(value) > 40:
        return f"Given: a string of {len(value)} characters"
    return f"Given: {json.dumps(value, ensure_ascii=False)[:60]}"


def _path(error: ErrorDetails, data: Any) -> list[str | int]:
    """The error's place in the body, without the names that pydantic gives to union branches."""
    path, steps = [], error["loc"]
    absent = steps[-1:] if error["type"] == "missing" else ()
    for step in steps[: len(steps) - len(absent)]:
        if (isinstance(data, dict) and step in data) or (
            isinstance(data, list) and isinstance(step, int)
        ):
            path.append(step)
            data = data[step]  # type: ignore[index]
    return [*path, *absent]


def _progress(located: tuple[list[str | int], ErrorDetails]) -> tuple[int, list[int], bool]:
    path, error = located
    return len(path), [step for step in path if isinstance(step, int)], not _is_type_error(error)


def _is_type_error(error: ErrorDetails) -> bool:
    return error["type"].endswith("_type") or error["type"] == "literal_error"


def _rule(error: ErrorDetails) -> str:
    if error["type"] in ("model_type", "dict_type"):
        return "must be an object"
    _, should, rule = error["msg"].partition("should ")
    if not should:
        return error["msg"].removeprefix("Value error, ")
    return "must " + rule.partition(" after validation")[0]
