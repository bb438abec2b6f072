"""The `shardline` and `text-generation-launcher` commands."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any, NoReturn

from shardline_checkpoint.errors import SetupError
from shardline_launcher import commands, entry_points, logs
from shardline_launcher.config.parsing import add_flags
from shardline_launcher.config.vllm_line import translate
from shardline_launcher.output import OutputRelay
from shardline_launcher.planning.flags import add_plan_flags
from shardline_proto.flags import Command, LogFlags

log = logging.getLogger(__name__)

Run = Callable[[argparse.Namespace], int | None]  # returns the exit status, if it is not 0

ENVIRONMENT_HELP = "Each flag is also read from the environment: --port from PORT."
VLLM_HELP = "The model may stand alone, and vLLM's flags are translated or explained."
TGI_DEFAULTS = {"max_stop_sequences": 4, "max_top_n_tokens": 5, "max_client_batch_size": 4}
SERVING: dict[Command, tuple[Run, str]] = {
    "serve": (commands.serve, "Serve a model from this host"),
    "shard": (commands.shard, "Run one rank of a replica that spans hosts, under torchrun"),
    "router": (commands.router, "Serve from shards that torchrun has started"),
}
TOOLS = {
    "batch": (entry_points.BATCH, "Answer a file of requests"),
    "bench": (entry_points.BENCH, "Measure a running server under load"),
}


class _Parser(argparse.ArgumentParser):
    takes_vllm_flags = False

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        if not self.takes_vllm_flags:
            return super().parse_known_args(args, namespace)
        line = translate(sys.argv[1:] if args is None else list(args))
        if line.errors:
            self.exit(2, "".join(f"{self.prog}: error: {error}\n" for error in line.errors))
        arguments, unknown = super().parse_known_args(line.words, namespace)
        arguments.flag_defaults = {**arguments.flag_defaults, **line.defaults}
        arguments.vllm_renamed, arguments.vllm_warnings = line.renamed, line.warnings
        return arguments, unknown

    def take_vllm_flags(self) -> None:
        self.takes_vllm_flags = True
        self.usage = "%(prog)s [MODEL] [flags]"
        self.description = f"{self.description} {VLLM_HELP}"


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
        if name == "serve":
            sub.take_vllm_flags()
    summary = "Work out whether a model fits, from its config.json"
    plan = subcommands.add_parser("plan", help=summary, allow_abbrev=False)
    add_plan_flags(plan)
    plan.set_defaults(run=commands.plan)
    doctor = subcommands.add_parser("doctor", help="Check the devices, kernels and collectives")
    doctor.add_argument("--num-shard", type=int, help="Ranks to test; by default one for each GPU")
    doctor.set_defaults(run=commands.doctor)
    for tool_name, (entry_point, summary) in TOOLS.items():
        # With no prefix for options here, every argument is passed on to its own parser.
        tool = subcommands.add_parser(tool_name, help=summary, add_help=False, prefix_chars="\0")
        tool.add_argument("arguments", nargs="*")
        tool.set_defaults(run=partial(commands.hand_over, entry_point))
    return parser


def serve_parser(name: str, run: Run, defaults: Mapping[str, int] = {}) -> argparse.ArgumentParser:
    """For a command that is `shardline serve` with a difference."""
    parser = _parser(name, f"Serve a model. {ENVIRONMENT_HELP}")
    add_flags(parser, "serve", defaults)
    parser.set_defaults(run=run)
    parser.take_vllm_flags()
    return parser


def main() -> NoReturn:
    execute(shardline_parser())


def main_as_tgi() -> NoReturn:
    open_to_the_network = partial(commands.serve, default_host="0.0.0.0")  # as TGI is
    execute(serve_parser("text-generation-launcher", open_to_the_network, TGI_DEFAULTS))


def execute(parser: argparse.ArgumentParser) -> NoReturn:
    arguments = parser.parse_args()
    arguments.relay = relay = OutputRelay()  # the commands that serve start it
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
    relay.close()
    os._exit(status)  # without waiting for the threads of a download or a collective


def _parser(name: str, description: str) -> _Parser:
    parser = _Parser(name, description=description, allow_abbrev=False)
    parser.set_defaults(vllm_renamed={}, vllm_warnings=(), relay=None)
    parser.add_argument("-V", "--version", action="version", version=version("shardline"))
    return parser
