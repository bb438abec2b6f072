"""What the commands that serve do, from their parsed arguments on."""

import argparse
import asyncio
import logging
import os
import platform
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

from shardline_checkpoint.errors import SetupError
from shardline_launcher import logs
from shardline_launcher.config import hardware
from shardline_launcher.config.config_file import ConfigFile
from shardline_launcher.config.reload import Reloader, read_command
from shardline_launcher.config.settings import Settings, settle, settle_file
from shardline_launcher.processes import supervision
from shardline_launcher.processes.listeners import authority, bind_address, listen, url
from shardline_launcher.processes.run_folder import run_folder
from shardline_launcher.processes.spare import Spare
from shardline_proto.flags import Flags

log = logging.getLogger(__name__)


def serve(
    arguments: argparse.Namespace,
    default_host: str,
    shard_entry_point: str,
    on_listening: Callable[[str], None],
    runner: asyncio.Runner,
    spare: Spare,
) -> None:
    flags, file = _begin("launcher", arguments)
    if file and file.has_tables:
        settings = settle_file(flags, file, os.environ)
    else:
        settings = settle(flags, hardware.place(flags.shards, os.environ), file=file)
    settings = _reloadable(replace(settings, shard_entry_point=shard_entry_point), arguments)
    settings, listeners = _open_ports(settings, default_host)
    on_listening(url(listeners[0]))
    with run_folder(flags.server.shard_uds_path) as folder:
        runner.run(supervision.supervise(settings, listeners, folder, spare))
    log.info("Stopped")


def router(arguments: argparse.Namespace, default_host: str) -> None:
    from shardline_launcher.processes.hosts import join_shards

    flags, _ = _begin("router", arguments)
    if not flags.hosts.shard_addresses:
        raise SetupError("--shard-addresses is required")
    settings = _reloadable(settle(flags, hardware.ELSEWHERE), arguments)
    join_shards(*_open_ports(settings, default_host))
    log.info("Stopped")


def shard(arguments: argparse.Namespace) -> None:
    from shardline_launcher.processes.hosts import run_shard

    flags, _ = _begin(f"shard-{os.environ.get('RANK', 0)}", arguments)
    run_shard(flags, os.environ)


def _begin(process: str, arguments: argparse.Namespace) -> tuple[Flags, ConfigFile | None]:
    flags, file = read_command(arguments)
    logs.configure(process, flags.logs)
    for theirs, ours in arguments.vllm_renamed.items():
        log.info("%s is %s here", theirs, ours)
    for warning in arguments.vllm_warnings:
        log.warning("%s", warning)
    if flags.logs.env:
        packages = (f"{name} {version(name)}" for name in ("shardline", "torch", "transformers"))
        system = f"{platform.platform()}, Python {platform.python_version()}"
        log.info("%s, %s", system, ", ".join(packages))
        with suppress(SetupError):  # it is raised again if a GPU is wanted
            log.info("GPUs: %s", [gpu.name for gpu in hardware.installed_gpus().values()] or "none")
    return flags, file


def _reloadable(settings: Settings, arguments: argparse.Namespace) -> Settings:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    flags = argparse.Namespace(**vars(arguments) | {"run": None, "relay": None})  # it is pickled
    output = arguments.relay and arguments.relay.dropped
    return replace(settings, source=Reloader(flags, settings), output=output)


def _open_ports(settings: Settings, default_host: str) -> tuple[Settings, list[socket.socket]]:
    flags = settings.flags.server
    host = bind_address(flags.hostname, default_host)
    http, metrics = listen(host, flags.port, "--port"), []
    names = [*(model.router.model.name for model in settings.models.values()), *settings.pipelines]
    log.info("Serving %s at %s", ", ".join(names), url(http))
    log.info("The live page is at %s/ui, and the API's manual at %s/docs", url(http), url(http))
    if flags.prometheus_port is not None and flags.prometheus_port != http.getsockname()[1]:
        metrics.append(listen(host, flags.prometheus_port, "--prometheus-port"))
        log.info("Metrics are also at %s/metrics", url(metrics[0]))
    if flags.grpc_port is not None:
        listen(host, flags.grpc_port, "--grpc-port").close()  # gRPC has to bind it itself
        settings = replace(settings, grpc_address=authority(host, flags.grpc_port))
    return settings, [http, *metrics]
