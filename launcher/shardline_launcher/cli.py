"""The `shardline` and `text-generation-launcher` commands."""

import argparse
import asyncio
import logging
import os
import platform
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import NoReturn

from shardline_launcher import hardware, logs
from shardline_launcher.flags import Flags
from shardline_launcher.jobs import ShardJob
from shardline_launcher.listeners import bind_address, listen, url
from shardline_launcher.parsing import add_flags, read_flags
from shardline_launcher.run_folder import run_folder
from shardline_launcher.serve import serve
from shardline_launcher.settings import settle
from shardline_shards.errors import SetupError

log = logging.getLogger(__name__)

SERVE_HELP = "Serve a model. Each flag is also read from the environment: --port from PORT."


def main() -> NoReturn:
    parser = _parser("shardline", "A multi-GPU text-generation server.")
    commands = parser.add_subparsers(dest="command", required=True)
    add_flags(
        commands.add_parser(
            "serve", help="Serve a model", description=SERVE_HELP, allow_abbrev=False
        )
    )
    doctor = commands.add_parser("doctor", help="Check the devices, kernels and collectives")
    doctor.add_argument("--num-shard", type=int, help="Ranks to test; by default one for each GPU")
    arguments = parser.parse_args()
    if arguments.command == "doctor":
        _exit_with(lambda: _doctor(arguments.num_shard))
    _exit_with(lambda: _serve(arguments, "127.0.0.1", ShardJob))


def main_as_tgi() -> NoReturn:
    """`shardline serve`, but open to the network by default, as TGI is."""
    serve_command("text-generation-launcher", default_host="0.0.0.0")


def serve_command(name: str, default_host: str, shard_job: type[ShardJob] = ShardJob) -> NoReturn:
    parser = _parser(name, SERVE_HELP)
    add_flags(parser)
    arguments = parser.parse_args()
    _exit_with(lambda: _serve(arguments, default_host, shard_job))


def _parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(name, description=description, allow_abbrev=False)
    parser.add_argument("-V", "--version", action="version", version=version("shardline"))
    return parser


def _exit_with(command: Callable[[], int]) -> NoReturn:
    logs.configure("launcher", logs.LogSettings())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until there is something to drain
    try:
        status = command()
    except SetupError as error:
        log.error("%s", error)
        status = 1
    except KeyboardInterrupt:
        status = 0
    sys.stdout.flush()
    logging.shutdown()
    os._exit(status)  # without waiting for the threads of an interrupted download


def _serve(arguments: argparse.Namespace, default_host: str, shard_job: type[ShardJob]) -> int:
    flags = read_flags(arguments, os.environ)
    log_settings = logs.LogSettings(flags.server.log_level, flags.server.json_output)
    logs.configure("launcher", log_settings)
    _log_environment(flags)
    if token := os.environ.get("HF_API_TOKEN"):  # TGI's other name for it
        os.environ.setdefault("HF_TOKEN", token)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or its own notes break the log's format
    settings = replace(settle(flags, os.environ), shard_job=shard_job)
    host = bind_address(flags.server.hostname, default_host)
    http = listen(host, flags.server.port, "--port")
    log.info("Serving %s at %s", flags.model.model_id, url(http))
    metrics = []
    if flags.server.prometheus_port not in (None, http.getsockname()[1]):
        metrics.append(listen(host, flags.server.prometheus_port or 0, "--prometheus-port"))
        log.info("Metrics are also at %s/metrics", url(metrics[0]))
    with run_folder(flags.server.shard_uds_path) as folder:
        asyncio.run(serve(settings, [http], metrics, folder, log_settings))
    log.info("Stopped")
    return 0


def _log_environment(flags: Flags) -> None:
    if flags.server.env:
        packages = (f"{name} {version(name)}" for name in ("shardline", "torch", "transformers"))
        log.info(
            "%s, Python %s, %s", platform.platform(), platform.python_version(), ", ".join(packages)
        )
        log.info("GPUs: %s", [gpu.name for gpu in hardware.installed_gpus().values()] or "none")


def _doctor(world_size: int | None) -> int:
    from shardline_shards.doctor import run

    return run(world_size)
