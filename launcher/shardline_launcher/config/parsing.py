"""Reads the flags from the command line and from the environment. The command line wins."""

import argparse
import inspect
import ipaddress
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar, get_type_hints

from shardline_checkpoint.errors import SetupError
from shardline_proto.flag_values import PORT, SWITCH
from shardline_proto.flags import Command, Flag, Flags, declared

Config = TypeVar("Config")

# Other programs read these too, so any setting of our own wins over them.
_STANDARD_VARIABLES = {"otlp_service_name": "OTEL_SERVICE_NAME"}


def sections() -> dict[str, type]:
    return get_type_hints(Flags)


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str | None:
    """ENV means other things to a shell, and CONFIG to much else, so those have no variable."""
    return None if name in ("env", "config") else name.upper()


def add_flags(
    parser: argparse.ArgumentParser, command: Command, defaults: Mapping[str, Any] = {}
) -> None:
    """`defaults` take the place of the declared ones."""
    parser.set_defaults(flag_defaults=defaults)
    for section in sections().values():
        group = parser.add_argument_group(section.__doc__)
        for name, flag in declared(section).items():
            if command not in flag.commands:
                continue
            flag = replace(flag, default=defaults.get(name, flag.default))
            names = [*filter(None, [flag.short]), option(name)]
            help = flag.help + (f" (default: {flag.shown_default})" if flag.shown_default else "")
            if flag.kind is SWITCH:
                group.add_argument(*names, action="append_const", const="true", help=help)
            else:
                group.add_argument(*names, action="append", metavar=flag.kind.metavar, help=help)


def read_flags(
    arguments: argparse.Namespace, environment: Mapping[str, str], saved: Mapping[str, Any] = {}
) -> Flags:
    """`saved` are the values in a config file, which give way to both."""
    standard = {name: environment.get(key) for name, key in _STANDARD_VARIABLES.items()}
    saved = {**arguments.flag_defaults, **{k: v for k, v in standard.items() if v}, **saved}
    return Flags(
        **{
            key: section(
                **{
                    name: _read(name, flag, getattr(arguments, name), environment, saved)
                    for name, flag in declared(section).items()
                    if hasattr(arguments, name)  # else this command does not take it
                }
            )
            for key, section in sections().items()
        }
    )


def given(section: Any) -> dict[str, str]:
    """The flags of a section that are not at their defaults, each with its help."""
    return {
        option(each.name): each.metadata["flag"].help
        for each in fields(section)
        if getattr(section, each.name) != each.default
    }


def fill(config: type[Config], section: Any, **settled: Any) -> Config:
    """Each field of the dataclass that is not `settled` takes the flag of its name."""
    names = inspect.signature(config).parameters.keys() & vars(section).keys()
    return config(**{name: getattr(section, name) for name in names} | settled)


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    flags = (each for section in sections().values() for each in declared(section).items())
    secrets = {variable(name) for name, flag in flags if flag.secret}
    return {name: text for name, text in environment.items() if name not in secrets}


def is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _read(
    name: str,
    flag: Flag,
    texts: list[str] | None,
    environment: Mapping[str, str],
    saved: Mapping[str, Any],
) -> Any:
    source = option(name)
    if not texts:
        text = environment.get(variable(name) or "")
        if not text or _set_by_the_platform(name, flag, text):
            return saved.get(name, flag.default)
        texts, source = [text], f"{variable(name)} ({source})"
    try:
        values = tuple(map(flag.kind.parse, texts))
    except ValueError as error:
        raise SetupError(f"{source} {error}") from None
    return values if flag.repeats else values[-1]


def _set_by_the_platform(name: str, flag: Flag, text: str) -> bool:
    """Containers get their name in HOSTNAME, and Kubernetes sets <SERVICE>_PORT to a URL."""
    if name == "hostname":
        return not is_ip_address(text)
    return flag.kind is PORT and text.startswith(("tcp://", "udp://"))
