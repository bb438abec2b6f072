"""Fills in the sampling fields that a request leaves out, from the checkpoint's defaults."""

from collections.abc import Mapping
from typing import TypeVar

from pydantic import BaseModel

OptionsT = TypeVar("OptionsT", bound=BaseModel)

_OF_SAMPLING_ALONE = frozenset({"temperature", "top_k", "top_p", "min_p", "typical_p"})


def with_defaults(options: OptionsT, defaults: Mapping[str, float]) -> OptionsT:
    """`do_sample: false` means greedy, unless the request says how it wants to sample."""
    given = options.model_fields_set
    missing = {name: value for name, value in defaults.items() if name not in given}
    if not missing.pop("do_sample", True) and not given & _OF_SAMPLING_ALONE:
        missing["temperature"] = 0.0
    return options.model_copy(update=missing) if missing else options


def without_defaults(options: OptionsT, defaults: Mapping[str, float]) -> OptionsT:
    """For a dialect with defaults of its own, which then count as given."""
    names = {*defaults, "temperature"}
    return options.model_copy(update={name: value for name, value in options if name in names})
