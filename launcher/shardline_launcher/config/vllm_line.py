"""Rewrites a command line of `vllm serve` in Shardline's own flags, before it is parsed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from shardline_launcher.config.parsing import option, sections
from shardline_proto.flag_values import SWITCH
from shardline_proto.flags import Flag, LimitFlags, declared
from shardline_proto.vllm_flags import ALIASES, HINTS, IDLE, SHORT, Alias, Arity, Idle

_OPTION = re.compile(r"(-[A-Za-z]+|--[A-Za-z][\w-]*)(?:[.+][^=\s]*|\d+)?(?:=.*)?", re.DOTALL)
_MODEL_FLAGS = ("--model", "--model-id", "--config")


@dataclass
class Translation:
    """No message holds a value that could be a secret."""

    words: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)  # vLLM's flags, each with ours
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    values: dict[str, object] = field(default_factory=dict)  # that aliases gave to our flags

    @property
    def defaults(self) -> Mapping[str, int]:
        """vLLM has no limit on requests in all, and ours must not cut down its batch."""
        size, replicas = self.values.get("--max-batch-size"), self.values.get("--num-replicas")
        if not isinstance(size, int):
            return {}
        two_batches = 2 * size * (replicas if isinstance(replicas, int) else 1)
        return {"max_concurrent_requests": max(LimitFlags.max_concurrent_requests, two_batches)}


def translate(line: Sequence[str]) -> Translation:
    own, result = _own_flags(), Translation()
    groups = list(_groups(line))
    bare = groups.pop(0)
    names_model = bool(bare) or any(_name(head) in _MODEL_FLAGS for head, *_ in groups)
    for head, *following in groups:
        name = _name(head)
        rule = _rule(name, own)
        if isinstance(rule, str):
            result.errors.append(f"{name} is vLLM's, and is not supported. {rule}.")
        elif rule is None:  # for argparse to refuse, or its own --help
            result.words += [head, *following]
        elif isinstance(rule, Flag):
            taken = 0 if rule.kind is SWITCH or not _is_bare(head) else 1
            result.words += [_respelt(head), *following[:taken]]
            bare += following[taken:]
        else:
            values, rest = _values(head, following, rule.arity)
            bare += rest
            if rule.arity != "none" and not values:
                result.errors.append(f"{name} needs a value.")
            elif rule.arity == "none" and "=" in head:
                result.errors.append(f"{name} takes no value.")
            elif len(values) > 1 and not names_model:  # or the model could become a key
                result.errors.append(f"{name} has several values, so name the model before it.")
            elif isinstance(rule, Idle):
                _ignore(result, name, rule, values)
            else:
                _rewrite(result, name, rule, values or [""], own)
    named = [word for word in result.words if word.partition("=")[0] == "--model-id"]
    if bare and len(bare) + len(named) > 1:
        result.errors.append("There is a word too many: only one model may follow no flag.")
    elif bare:
        result.words.append(f"--model-id={bare[0]}")
    return result


def _own_flags() -> dict[str, Flag]:
    flags: dict[str, Flag] = {}
    for section in sections().values():
        for name, flag in declared(section).items():
            if "serve" in flag.commands:
                flags |= dict.fromkeys((option(name), flag.short or option(name)), flag)
    return flags


def _groups(line: Sequence[str]) -> Iterator[list[str]]:
    """The words before any flag, and then each flag with the words that follow it."""
    group: list[str] = []
    for word in line:
        if _OPTION.fullmatch(word):
            yield group
            group = []
        group.append(word)
    yield group


def _name(head: str) -> str:
    """vLLM takes underscores, `-O3`, and `--flag.key` for a key of a flag's JSON."""
    match = _OPTION.fullmatch(head)
    assert match
    return SHORT.get(match[1], match[1].replace("_", "-"))


def _respelt(head: str) -> str:
    name, sign, value = head.partition("=")
    return name.replace("_", "-") + sign + value


def _is_bare(head: str) -> bool:
    """Not `--port=80` or `-p80`, which hold their value."""
    return _respelt(head) == _name(head)


def _rule(name: str, own: Mapping[str, Flag]) -> Alias | Flag | Idle | str | None:
    if rule := ALIASES.get(name) or own.get(name) or IDLE.get(name) or HINTS.get(name):
        return rule
    if not name.startswith("--no-"):  # each of vLLM's switches has such an opposite
        return None
    positive = name.replace("--no-", "--", 1)
    rule = _rule(positive, own)
    if isinstance(rule, Alias | Flag):
        is_switch = rule.kind is SWITCH if isinstance(rule, Flag) else rule.arity == "none"
        return Idle(f"It does not undo {positive}: leave that out", "none") if is_switch else None
    return rule


def _values(head: str, following: list[str], arity: Arity) -> tuple[list[str], list[str]]:
    """Those of the flag, and the words that are left."""
    if "=" in head:
        return [head.partition("=")[2]], following
    count = {"none": 0, "one": 1, "several": len(following)}[arity]
    return following[:count], following[count:]


def _ignore(result: Translation, name: str, rule: Idle, values: list[str]) -> None:
    if rule.only and values[0] not in rule.only:
        result.errors.append(f"{name} may only be {' or '.join(rule.only)}. {rule.reason}.")
    else:
        result.warnings.append(f"{name} has no effect. {rule.reason}.")


def _rewrite(
    result: Translation, name: str, alias: Alias, values: list[str], own: Mapping[str, Flag]
) -> None:
    for place, value in enumerate(values):
        target = alias.rest if place and alias.rest else alias.target
        kind = own[target].kind
        try:
            for text in alias.convert(value):
                if name != target:  # or else it is checked with the rest of our own
                    result.values[target] = kind.parse(text)
                result.words.append(target if kind is SWITCH else f"{target}={text}")
        except ValueError as error:
            result.errors.append(f"{name} {error}.")
    if name != alias.target and alias.target in result.values:
        result.renamed[name] = alias.target
