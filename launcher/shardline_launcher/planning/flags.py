"""The flags of `shardline plan`."""

import argparse
import math
import re

from shardline_launcher.config.parsing import add_flags
from shardline_launcher.planning.cards import CARDS

_UNITS = {"MB": 10**6, "GB": 10**9, "MIB": 1 << 20, "GIB": 1 << 30}


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("The machine; by default, this one").add_argument
    add("--gpu", type=str.upper, choices=CARDS, help="Sets the next two")
    add("--gpu-memory", type=_size, metavar="SIZE", help="Of each GPU, as in 80GiB or 24GB")
    add("--bandwidth", type=_positive, metavar="X", help="Of each GPU, or of the host, in GB/s")
    parser.add_argument("--json", action="store_true", help="Print the plan as JSON")
    add_flags(parser, "serve")


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([MG]I?B)", text.strip().upper())
    if not match or not (size := int(float(match[1]) * _UNITS[match[2]])):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GiB or 24GB")
    return size


def _positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0")
    return value
