"""A checkpoint whose config says, module by module, which format each matrix has."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from shardline_checkpoint.formats.base import FLOATS, WeightFormat
from shardline_checkpoint.layout import Role
from shardline_checkpoint.options import Options

# A config names modules from the top of the model, and a layout from the top of the decoder.
_WRAPPERS = (
    "model.",
    "transformer.",
    "language_model.model.",
    "model.language_model.",
    "backbone.",
)
_WRAPPED = re.compile(r"^((model|transformer|language_model|backbone)\.)+")
_CLASSES: dict[str, tuple[Role, ...]] = {"Linear": ("layer", "head"), "Embedding": ("embedding",)}
_HEAD = "lm_head"


@dataclass(frozen=True)
class Modules:
    """Some of a model's matrices."""

    names: frozenset[str] = frozenset()  # of a module or of one around it, whole or in part
    patterns: tuple[re.Pattern[str], ...] = ()  # each must match the start of a full name
    roles: tuple[Role, ...] = ()

    @classmethod
    def read(cls, saved: Options, key: str, entries: Iterable[object] | None = None) -> "Modules":
        """From plain names, globs, class names, and regular expressions after `re:`."""
        names, patterns, globs = set(), [], []
        roles: list[Role] = []
        for entry in saved.get(key, list, []) if entries is None else entries:
            if not isinstance(entry, str):
                saved.refuse(key, "it must list the names of modules")
            if entry in _CLASSES:
                roles += _CLASSES[entry]
            elif entry.startswith("re:"):
                try:
                    patterns.append(re.compile(entry.removeprefix("re:")))
                except re.error as error:
                    saved.refuse(key, f"{entry} is not a regular expression ({error})")
            elif "*" in entry:
                globs += [fnmatch.translate(entry), fnmatch.translate(f"{entry}.*")]
            else:
                names.add(_WRAPPED.sub("", entry))
        patterns += [re.compile("|".join(globs))] if globs else []
        return cls(frozenset(names), tuple(patterns), tuple(roles))

    @cached_property
    def _last_parts(self) -> set[str]:
        """A mixture has tens of thousands of matrices, and this rules most out quickly."""
        return {name.rpartition(".")[2] for name in self.names}

    def include(self, name: str, role: Role) -> bool:
        if role in self.roles:
            return True
        parts = name.split(".")
        runs = (parts[start:stop] for stop in range(len(parts) + 1) for start in range(stop))
        if not self._last_parts.isdisjoint(parts) and not self.names.isdisjoint(
            map(".".join, runs)
        ):
            return True
        if not self.patterns:
            return False
        full = [wrapper + name for wrapper in _WRAPPERS]
        if not name.startswith(("layers.", "h.")):
            full += [name, f"language_model.{name}"]
        return any(pattern.match(each) for pattern in self.patterns for each in full)


LAYERS = Modules(roles=("layer",))
LINEAR = Modules(roles=_CLASSES["Linear"])
Rule = tuple[Modules, WeightFormat]


@dataclass(frozen=True, kw_only=True)
class Mixed(WeightFormat):
    rules: tuple[Rule, ...] = field(hash=False)  # the first that includes a matrix decides
    saved: bool = True

    def of(self, name: str, role: Role) -> WeightFormat:
        name = _HEAD if role == "head" else _WRAPPED.sub("", name)
        form = next((form for some, form in self.rules if some.include(name, role)), FLOATS)
        return form if form.name else self.of_floats(role)

    @property
    def members(self) -> tuple[WeightFormat, ...]:
        return tuple(dict.fromkeys(form for _, form in self.rules if form.name))


def left_alone(saved: Options, *keys: str) -> tuple[Rule, ...]:
    """Rules for the lists of modules that stay in floats."""
    return tuple((Modules.read(saved, key), FLOATS) for key in keys if saved.raw(key))
