"""What each command does, from its parsed arguments on."""

import argparse
import asyncio
import logging
import os
import platform
import socket
from dataclasses import replace
from importlib.metadata import version

from shardline_launcher import hardware, logs, supervision
from shardline_launcher.flags import Flags
from shardline_launcher.jobs import ShardJob
from shardline_launcher.listeners import bind_address, listen, url
from shardline_launcher.parsing import read_flags
from shardline_launcher.run_folder import run_folder
from shardline_launcher.settings import settle
from shardline_shards.errors import SetupError

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"


def serve(
    arguments: argparse.Namespace,
    default_host: str = LOOPBACK,
    shard_job: type[ShardJob] = ShardJob,
) -> None:
    flags = _begin("launcher", arguments)
    settings = replace(settle(flags, hardware.place(flags.shards, os.environ)), shard_job=shard_job)
    http, metrics = _open_ports(flags, default_host)
    with run_folder(flags.server.shard_uds_path) as folder:
        asyncio.run(supervision.supervise(settings, http, metrics, folder, _log_settings(flags)))
    log.info("Stopped")


def router(arguments: argparse.Namespace) -> None:
    from shardline_launcher.hosts import join_shards

    flags = _begin("router", arguments)
    if not flags.hosts.shard_addresses:
        raise SetupError("--shard-addresses is required")
    join_shards(settle(flags, hardware.ELSEWHERE), *_open_ports(flags, LOOPBACK))
    log.info("Stopped")


def shard(arguments: argparse.Namespace) -> None:
    from shardline_launcher.hosts import run_shard

    run_shard(_begin(f"shard-{os.environ.get('RANK', 0)}", arguments), os.environ)


def doctor(arguments: argparse.Namespace) -> int:
    from shardline_shards.doctor import run

    return run(arguments.num_shard)


def _begin(process: str, arguments: argparse.Namespace) -> Flags:
    flags = read_flags(arguments, os.environ)
    logs.configure(process, _log_settings(flags))
    if token := os.environ.get("HF_API_TOKEN"):  # TGI's other name for it
        os.environ.setdefault("HF_TOKEN", token)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or its own notes break the log's format
    if flags.logs.env:
        packages = (f"{name} {version(name)}" for name in ("shardline", "torch", "transformers"))
        system = f"{platform.platform()}, Python {platform.python_version()}"
        log.info("%s, %s", system, ", ".join(packages))
        log.info("GPUs: %s", [gpu.name for gpu in hardware.installed_gpus().values()] or "none")
    return flags


def _log_settings(flags: Flags) -> logs.LogSettings:
    return logs.LogSettings(flags.logs.log_level, flags.logs.json_output)


def _open_ports(flags: Flags, default_host: str) -> tuple[list[socket.socket], list[socket.socket]]:
    host, second_port = (
        bind_address(flags.server.hostname, default_host),
        flags.server.prometheus_port,
    )
    http = listen(host, flags.server.port, "--port")
    log.info("Serving %s at %s", flags.model.model_id, url(http))
    if second_port is None or second_port == http.getsockname()[1]:
        return [http], []
    metrics = listen(host, second_port, "--prometheus-port")
    log.info("Metrics are also at %s/metrics", url(metrics))
    return [http], [metrics]
