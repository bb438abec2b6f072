"""Parsers for the text of a flag or an environment variable. Each error says what was expected."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any

from shardline_checkpoint.files import from_home


@dataclass(frozen=True)
class Kind:
    metavar: str
    expected: str
    convert: Callable[[str], Any]
    accepts: Callable[[Any], bool] = lambda _: True

    def parse(self, text: str) -> Any:
        try:
            value = self.convert(text)
            if self.accepts(value):
                return value
        except (ValueError, KeyError):
            pass
        raise ValueError(f"must be {self.expected}, not {text!r}")


def whole(least: int, most: int = 2**31 - 1) -> Kind:
    expected = f"a whole number from {least} to {most}"
    return Kind("N", expected, int, lambda value: least <= value <= most)


def number(expected: str, accepts: Callable[[float], bool]) -> Kind:
    return Kind("X", expected, float, lambda value: math.isfinite(value) and accepts(value))


def choice(*options: str) -> Kind:
    return Kind("|".join(options), f"one of {', '.join(options)}", str, options.__contains__)


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(sorted({int(part) for part in text.split(",")} - {0}))


def _log_level(text: str) -> str:
    """TGI also takes levels for its own modules, as in `info,text_generation_router=debug`."""
    names = {"trace": "debug", "warn": "warning", "off": "error"}
    level = next((part for part in text.lower().split(",") if "=" not in part), "info").strip()
    return names.get(level, level)


_TRUTH = dict.fromkeys(("true", "1", "yes", "on"), True)
_TRUTH |= dict.fromkeys(("false", "0", "no", "off"), False)
_LEVELS = ("debug", "info", "warning", "error")

TEXT = Kind("TEXT", "some text", str, bool)
PATH = Kind("PATH", "a path", from_home)
BOOLEAN = Kind("true|false", "true or false", lambda text: _TRUTH[text.strip().lower()])
SWITCH = Kind("", BOOLEAN.expected, BOOLEAN.convert)  # takes no value on the command line
IP_ADDRESS = Kind("IP", "an IP address", lambda text: str(ip_address(text)))
ADDRESSES = Kind(
    "HOST:PORT,...",
    "a list of HOST:PORT",
    lambda text: tuple(map(str.strip, text.split(","))),
    lambda addresses: all(re.fullmatch(r"([\w.-]+|\[[\w:.]+\]):\d{1,5}", a) for a in addresses),
)
PORT = whole(0, 65535)
POSITIVE = number("a number above 0", lambda value: value > 0)
NOT_NEGATIVE = number("a number, 0 or more", lambda value: value >= 0)
FRACTION = number("a number above 0 and at most 1", lambda value: 0 < value <= 1)
SIZES = Kind("N,N,...", "sizes such as 1,2,4, or 0", _sizes, lambda all_: min(all_, default=0) >= 0)
LOG_LEVEL = Kind(
    "|".join(_LEVELS), f"one of {', '.join(_LEVELS)}", _log_level, _LEVELS.__contains__
)
