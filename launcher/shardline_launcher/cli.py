"""The `shardline` and `text-generation-launcher` commands."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import NoReturn

from shardline_checkpoint.errors import SetupError
from shardline_launcher import commands, logs
from shardline_launcher.config.parsing import add_flags
from shardline_proto.flags import Command, LogFlags

log = logging.getLogger(__name__)

Run = Callable[[argparse.Namespace], int | None]  # returns the exit status, if it is not 0

ENVIRONMENT_HELP = "Each flag is also read from the environment: --port from PORT."
TGI_DEFAULTS = {"max_stop_sequences": 4, "max_top_n_tokens": 5, "max_client_batch_size": 4}
SERVING: dict[Command, tuple[Run, str]] = {
    "serve": (commands.serve, "Serve a model from this host"),
    "shard": (commands.shard, "Run one rank of a replica that spans hosts, under torchrun"),
    "router": (commands.router, "Serve from shards that torchrun has started"),
}


def shardline_parser() -> argparse.ArgumentParser:
    parser = _parser("shardline", "A multi-GPU text-generation server.")
    subcommands = parser.add_subparsers(dest="command", required=True)
    for name, (run, summary) in SERVING.items():
        description = f"{summary}. {ENVIRONMENT_HELP}"
        sub = subcommands.add_parser(
            name, help=summary, description=description, allow_abbrev=False
        )
        add_flags(sub, name)
        sub.set_defaults(run=run)
    doctor = subcommands.add_parser("doctor", help="Check the devices, kernels and collectives")
    doctor.add_argument("--num-shard", type=int, help="Ranks to test; by default one for each GPU")
    doctor.set_defaults(run=commands.doctor)
    # With no prefix for options here, every argument is passed on to its own parser.
    bench = subcommands.add_parser(
        "bench", help="Measure a running server under load", add_help=False, prefix_chars="\0"
    )
    bench.add_argument("arguments", nargs="*")
    bench.set_defaults(run=commands.bench)
    return parser


def serve_parser(name: str, run: Run, defaults: Mapping[str, int] = {}) -> argparse.ArgumentParser:
    """For a command that is `shardline serve` with a difference."""
    parser = _parser(name, f"Serve a model. {ENVIRONMENT_HELP}")
    add_flags(parser, "serve", defaults)
    parser.set_defaults(run=run)
    return parser


def main() -> NoReturn:
    execute(shardline_parser())


def main_as_tgi() -> NoReturn:
    open_to_the_network = partial(commands.serve, default_host="0.0.0.0")  # as TGI is
    execute(serve_parser("text-generation-launcher", open_to_the_network, TGI_DEFAULTS))


def execute(parser: argparse.ArgumentParser) -> NoReturn:
    arguments = parser.parse_args()
    logs.configure("launcher", LogFlags())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until there is something to drain
    try:
        status = arguments.run(arguments) or 0
    except SetupError as error:
        log.error("%s", error)
        status = 1
    except KeyboardInterrupt:
        status = 0
    except Exception:
        log.exception("Failed")
        status = 1
    sys.stdout.flush()
    logging.shutdown()
    os._exit(status)  # without waiting for the threads of a download or a collective


def _parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(name, description=description, allow_abbrev=False)
    parser.add_argument("-V", "--version", action="version", version=version("shardline"))
    return parser
