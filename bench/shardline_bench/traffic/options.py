"""The flags of `shardline bench`."""

import argparse
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from shardline_bench.traffic import kserve, openai
from shardline_bench.traffic.client import Api, Asking
from shardline_bench.traffic.figures import LATENCIES, Goal
from shardline_bench.traffic.windows import SETTLED, Method

T = TypeVar("T")

APIS: dict[str, type[Api]] = {
    "completions": openai.Completions,
    "chat": openai.Chat,
    "embeddings": openai.Embeddings,
    "kserve": kserve.Infer,
    "kserve-generate": kserve.Generate,
}
_MOST_LEVELS = 1000
_PLOTS = (".png", ".svg", ".pdf")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "shardline bench",
        description="Measure what an OpenAI-style or KServe server can hold.",
        epilog="Exit status: 0, or 1 if the run failed, or 3 if no level met the goals.",
        allow_abbrev=False,
    )
    for declare in (_server, _load, _prompts, _method, _output):
        declare(parser)
    options = parser.parse_args(argv)
    if options.prefix_tokens > options.prompt_tokens:
        parser.error("--prefix-tokens must be at most --prompt-tokens")
    if options.plot and options.plot.suffix.lower() not in _PLOTS:
        parser.error(f"--plot must end in one of {', '.join(_PLOTS)}")
    if options.rows > 1 and APIS[options.api].can_stream:
        parser.error("--rows needs --api embeddings or kserve")
    streams = options.stream and APIS[options.api].can_stream
    if not streams and any(goal.latency != "latency" for goal in options.goal):
        parser.error("only a stream has times for its tokens: this run can have a `latency` goal")
    return options


def _server(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("The server").add_argument
    add("--url", type=_checked(_url), default="http://127.0.0.1:3000", help="%(default)s")
    add("--api", choices=APIS, default="completions", help="%(default)s")
    add("--model", help="by default the server's first")
    add("--api-key", default=os.environ.get("API_KEY"), metavar="KEY", help="or set API_KEY")
    add(
        "--timeout", type=_SECONDS, default=600, metavar="SECONDS", help="of a request: %(default)s"
    )


def _load(parser: argparse.ArgumentParser) -> None:
    about = "LEVELS is a list, as in 1,4,16, or a range, as in 2:10:2."
    add = parser.add_argument_group("The load", about).add_mutually_exclusive_group().add_argument
    clients, rates = _checked(lambda t: _levels(t, int)), _checked(lambda t: _levels(t, float))
    add("--concurrency", type=clients, default=[1], metavar="LEVELS", help="clients; by default 1")
    add("--rate", type=rates, metavar="LEVELS", help="Poisson arrivals, in requests a second")


def _prompts(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument_group("Requests").add_argument, argparse.BooleanOptionalAction
    add("--prompts", type=Path, metavar="FILE", help="text, a prompt a line, or JSON Lines")
    add("--encoding", metavar="NAME", help="of that file, if it is not Unicode")
    add("--prompt-tokens", type=_COUNT, default=64, metavar="N", help="with no file: %(default)s")
    add("--prefix-tokens", type=_at_least(0), default=0, metavar="N", help="that those all share")
    add("--max-tokens", type=_COUNT, default=Asking.max_tokens, metavar="N", help="%(default)s")
    add("--ignore-eos", action=switch, help="run to --max-tokens; by default only with no file")
    add("--stream", action=switch, default=True, help="by default replies are streamed")
    add("--rows", type=_COUNT, default=1, metavar="N", help="in a request for embeddings or KServe")
    shape = _checked(_shape)
    add("--shape", type=shape, action="append", default=[], metavar="INPUT:N,N", help="of one row")
    add("--extra", type=_checked(_object), default={}, metavar="JSON", help="more for each body")
    add("--seed", type=int, metavar="N", help="repeats prompts and arrivals, so a cache may hit")


def _method(parser: argparse.ArgumentParser) -> None:
    about = f"A level is held until {SETTLED} windows in a row agree. Those are reported."
    add = parser.add_argument_group("Measuring", about).add_argument
    pause, windows = _checked(lambda text: _number(text, float, 0)), _at_least(SETTLED)
    add("--warm-up", type=pause, default=Method.warm_up, metavar="SECONDS", help="%(default)s")
    add("--window", type=_SECONDS, default=Method.window, metavar="SECONDS", help="%(default)s")
    add("--stability", type=_SECONDS, default=10, metavar="PERCENT", help="%(default)s")
    add("--max-windows", type=windows, default=Method.max_windows, metavar="N", help="%(default)s")
    add("--requests", type=_COUNT, metavar="N", help="send this many a level, in place of windows")


def _output(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Results").add_argument
    about = f"as in first_token:p99=200, for {', '.join(LATENCIES)}; may be repeated"
    add("--goal", type=_checked(Goal.parse), action="append", default=[], help=about)
    for name in ("json", "csv", "plot"):
        add(f"--{name}", type=_checked(_writable), metavar="FILE")


def _checked(convert: Callable[[str], T]) -> Callable[[str], T]:
    def checked(text: str) -> T:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _number(text: str, kind: type[int] | type[float], least: float) -> float:
    try:
        if least <= (number := kind(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a {'whole ' * (kind is int)}number of at least {least:g}")


def _at_least(least: int) -> Callable[[str], float]:
    return _checked(lambda text: _number(text, int, least))


_COUNT = _at_least(1)
_SECONDS = _checked(lambda text: _number(text, float, 0.001))


def _levels(text: str, kind: type[int] | type[float]) -> list[float]:
    levels: list[float] = []
    for part in text.split(","):
        numbers = [_number(each, kind, 1 if kind is int else 0.001) for each in part.split(":")]
        start, end, step = (*numbers, 1)[:3] if numbers[1:] else (numbers[0], numbers[0], 1)
        steps = math.floor((end - start) / step + 1e-9)
        if numbers[3:] or not 0 <= steps < _MOST_LEVELS:
            raise ValueError(f"{part!r} is not START:END[:STEP], of 1 to {_MOST_LEVELS} levels")
        levels += (round(start + step * index, 9) for index in range(steps + 1))
    return levels


def _url(text: str) -> str:
    parts = urlsplit(text if "://" in text else f"http://{text}")
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{text!r} is not an HTTP address")
    if parts.username or parts.query:
        raise ValueError("the address is saved with the results: give a key with --api-key")
    return parts.geturl().rstrip("/").removesuffix("/v1").removesuffix("/v2")


def _shape(text: str) -> tuple[str, list[int]]:
    name, _, sizes = text.rpartition(":")
    return name, [int(_number(size, int, 1)) for size in sizes.split(",")]


def _object(text: str) -> dict[str, object]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError("it must be a JSON object")
    return value


def _writable(text: str) -> Path:
    """Found out before the run, not after it."""
    path = Path(text)
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {text}")
    return path
