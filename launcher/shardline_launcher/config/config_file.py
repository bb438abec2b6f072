"""Reads --config. Its keys are the flags' names, and every mistake is reported with its place."""

import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

from shardline_checkpoint.adapters.sources import with_folders_beside
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import from_home
from shardline_checkpoint.hub import is_on_disk
from shardline_launcher.config.chat_template import is_template
from shardline_launcher.config.files import read_text
from shardline_launcher.config.parsing import option, sections
from shardline_proto.flag_values import PATH, SIZES, TEXT
from shardline_proto.flags import Flag, Flags, declared

Place = tuple[str | int, ...]  # the keys and list positions that lead to a value

_MODEL_SECTIONS = ("model", "shards", "limits", "harmless", "refused")
_OWN = (  # never inherited
    *("model_id", "revision", "served_model_name", "served_model_alias"),
    *("tokenizer_config_path", "chat_template", "lora_adapters", "onnx_batch_axis"),
)
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


def _serve_flags(keys: Collection[str]) -> dict[str, Flag]:
    return {
        name: flag
        for key in keys
        for name, flag in declared(sections()[key]).items()
        if "serve" in flag.commands and name != "config"
    }


class ConfigFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        text = re.sub(r"\r\n?", "\n", read_text("--config", path))
        try:
            self._root = tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            stray = _stray_character(text, str(error))
            raise SetupError(f"{path} is not valid TOML: {error}{stray}") from None
        if not self._root:  # a file that lost its keys must not leave the server open
            raise SetupError(f"--config {path} is empty")
        self.settings = self.flags((), _serve_flags(sections()), ("models", "pipelines", "keys"))
        self.models, self.pipelines = self._names("models"), self._names("pipelines")
        self.key_names = self._names("keys")
        for name in set(self.models) & set(self.pipelines):
            self.refuse(("pipelines", name), "a model has that name too")

    @property
    def has_tables(self) -> bool:
        """Whether it says what to serve."""
        return bool(self.models or self.pipelines)

    def model_flags(self, defaults: Flags) -> dict[str, Flags]:
        """Of each [models.NAME]. What its table leaves out, it takes from the server's flags."""
        for name in _OWN if self.models else ():
            if getattr(defaults.model, name) != getattr(type(defaults.model), name):
                raise SetupError(f"{option(name)} belongs in a [models.NAME] table of {self.path}")
        models = {}
        for name in self.models:
            values = self.flags(("models", name), _serve_flags(_MODEL_SECTIONS))
            if "model_id" not in values:
                self.refuse(("models", name), "it needs a model-id")
            models[name] = with_values(defaults, values)
        return models

    def table(self, place: Place) -> dict[str, Any]:
        if not isinstance(table := _find(self._root, place), dict | None):
            self.refuse(place, f"it must be a table, not {_kind(table)}")
        return table or {}

    def keys(self, place: Place, known: Collection[str]) -> dict[str, Place]:
        """The places of a table's keys, by their names with underscores, as `known` has them."""
        found: dict[str, Place] = {}
        for key in self.table(place):
            name = key.replace("-", "_")
            if name not in known:
                self.refuse((*place, key), _unknown(name, known, bool(place)))
            if name in found:
                self.refuse((*place, key), "it is given twice")
            found[name] = (*place, key)
        return found

    def flags(
        self, place: Place, flags: Mapping[str, Flag], others: Collection[str] = ()
    ) -> dict[str, Any]:
        """The values of the flags in a table, which may have `others` too."""
        keys = self.keys(place, [*flags, *others]).items()
        return {name: self._parse(at, name, flags[name]) for name, at in keys if name in flags}

    def value(self, place: Place, kind: type | tuple[type, ...], expected: str) -> Any:
        if not isinstance(value := _find(self._root, place), kind):
            self.refuse(place, f"it must be {expected}, not {_kind(value)}")
        return value

    def beside(self, path: Path) -> Path:
        """A relative path starts at the file, wherever the server is started."""
        return self.path.absolute().parent / from_home(path)

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            self.refuse(place, str(error))

    def refuse(self, place: Place, message: str) -> NoReturn:
        keys = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in place)[1:]
        raise SetupError(f"{self.path}, {keys}: {message}") from None

    def _names(self, kind: str) -> list[str]:
        for name in (names := list(self.table((kind,)))):
            if not _NAME.fullmatch(name) or name == "stats":
                rule = "a name has letters, digits and any of _.- and is not `stats`"
                self.refuse((kind, name), f"{rule}, since it goes in URLs and labels")
            self.table((kind, name))
        return names

    def _parse(self, place: Place, name: str, flag: Flag) -> Any:
        value = _find(self._root, place)
        if flag.kind is SIZES and isinstance(value, list):
            value = ",".join(map(str, value or [0]))
        if flag.repeats and value == []:  # with no keys or no origins, the server is open to all
            self.refuse(place, "it needs at least one value, or else leave it out")
        values = []
        for item in value if flag.repeats and isinstance(value, list) else [value]:
            is_switch = flag.kind.expected == "true or false"
            if not isinstance(item, str | int | float) or (type(item) is bool and not is_switch):
                self.refuse(place, f"it must be {flag.kind.expected}, not {_kind(item)}")
            if flag.kind in (TEXT, PATH) and not isinstance(item, str):  # 1.10 would become 1.1
                self.refuse(place, f"it must be {flag.kind.expected}, in quotes")
            try:
                parsed = flag.kind.parse(str(item))
            except ValueError as error:
                self.refuse(place, f"it {error}")
            if flag.kind is PATH:
                parsed = self.beside(parsed)
            elif name == "lora_adapters":
                with self.at(place):
                    parsed = with_folders_beside(parsed, self.beside)
            elif self._names_a_file(name, parsed):
                parsed = str(self.beside(Path(parsed)))
            values.append(parsed)
        return tuple(values) if flag.repeats else values[0]

    def _names_a_file(self, name: str, value: Any) -> bool:
        """For the flags whose text may be a path, or something else."""
        if name == "model_id":
            return value[0] == "." or is_on_disk(self.beside(Path(value)))
        return name == "chat_template" and not is_template(value)


def with_values(flags: Flags, values: Mapping[str, Any]) -> Flags:
    changed = {
        key: replace(section, **{name: values[name] for name in vars(section) if name in values})
        for key, section in vars(flags).items()
    }
    return Flags(**changed)


def suggestion(name: str, known: Collection[str]) -> str:
    close = get_close_matches(name, known, 1)
    return f"Did you mean {close[0]}?" if close else f"The choices are {', '.join(known)}."


def _stray_character(text: str, error: str) -> str:
    """Pasted text brings no-break spaces and curly quotes, which look right."""
    if not (place := re.search(r"at line (\d+), column (\d+)", error)):
        return ""
    line, column = map(int, place.groups())
    character = text.split("\n")[line - 1][column - 1 : column]
    name = "" if character.isascii() else unicodedata.name(character, "")
    return name and f". That character is a {name.lower()}."


def _unknown(name: str, known: Collection[str], in_table: bool) -> str:
    if in_table and name in _serve_flags(sections().keys() - _MODEL_SECTIONS):
        return "it applies to the whole server, so it goes above the first table"
    keys = [each.replace("_", "-") for each in known]
    if len(keys) > 12 and not get_close_matches(name.lower().replace("_", "-"), keys):
        return "there is no such key. `shardline serve --help` lists the flags."
    return f"there is no such key. {suggestion(name.lower().replace('_', '-'), keys)}"


def _find(value: Any, place: Place) -> Any:
    for key in place:
        try:
            value = value[key]
        except (LookupError, TypeError):
            return None
    return value


def _kind(value: object) -> str:
    kinds = {dict: "a table", list: "a list", bool: str(value).lower(), type(None): "missing"}
    return kinds.get(type(value)) or (repr(value) if isinstance(value, str) else str(value))
