"""The commands. Each imports what it needs when it runs, so that `serve` can begin at once."""

import argparse
import asyncio
import os
from collections.abc import Callable
from pkgutil import resolve_name

from shardline_launcher import entry_points
from shardline_launcher.processes.spare import Spare

LOOPBACK = "127.0.0.1"


def serve(
    arguments: argparse.Namespace,
    default_host: str = LOOPBACK,
    shard_entry_point: str = entry_points.SHARD,
    on_listening: Callable[[str], None] = lambda url: None,
) -> None:
    _prepare_for_children(arguments)
    with asyncio.Runner() as runner:
        spare = Spare()
        try:
            if module := entry_points.SLOW_IMPORTS.get(shard_entry_point):
                runner.run(spare.start(module))
            from shardline_launcher import serving

            serving.serve(arguments, default_host, shard_entry_point, on_listening, runner, spare)
        finally:
            runner.run(spare.discard())


def router(arguments: argparse.Namespace) -> None:
    from shardline_launcher import serving

    _prepare_for_children(arguments)
    serving.router(arguments, LOOPBACK)


def shard(arguments: argparse.Namespace) -> None:
    from shardline_launcher import serving

    _prepare_for_children(arguments)
    serving.shard(arguments)


def plan(arguments: argparse.Namespace) -> int:
    from shardline_launcher.planning import command

    return command.plan(arguments)


def doctor(arguments: argparse.Namespace) -> int:
    return int(resolve_name(entry_points.DOCTOR)(arguments.num_shard))


def hand_over(entry_point: str, arguments: argparse.Namespace) -> int:
    return int(resolve_name(entry_point)(arguments.arguments))


def _prepare_for_children(arguments: argparse.Namespace) -> None:
    """They inherit the output and the environment."""
    if arguments.relay:
        arguments.relay.start()
    if token := os.environ.get("HF_API_TOKEN"):  # TGI's other name for it
        os.environ.setdefault("HF_TOKEN", token)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or its own notes break the log's format
    # numpy's and torch's idle threads spin for about 0.3 ms, and not for tens, on shared cores.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
