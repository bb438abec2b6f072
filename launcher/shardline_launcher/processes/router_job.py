"""What the router's process runs. Its heavy imports happen there, never in the launcher."""

import asyncio
import os
import shutil
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.imports import without_collection
from shardline_launcher.processes.control import Channel
from shardline_launcher.processes.descriptors import raise_file_limit
from shardline_router.config import RouterConfig

if TYPE_CHECKING:
    from shardline_router.transport.link import Supervisor


async def route(
    config: RouterConfig,
    supervisors: Sequence["Supervisor"],
    listeners: list[socket.socket],
    reload: asyncio.Event,
    on_draining: Callable[[], None] = lambda: None,
) -> None:
    """Be the router, until it has drained. Listeners after the first are for metrics."""
    with without_collection():
        from shardline_router.errors import CannotServe
        from shardline_router.main import serve
    raise_file_limit()  # for --max-connections
    try:
        await serve(config, supervisors, listeners[:1], listeners[1:], reload, on_draining)
    except CannotServe as error:
        raise SetupError(str(error)) from None


def run_router(config: RouterConfig, fds: list[int], folder: Path, control: socket.socket) -> None:
    import uvloop

    from shardline_launcher.processes.supervisor import Launcher, LauncherSupervisor

    async def listen(launcher: Launcher) -> None:
        await launcher.listen()
        shutil.rmtree(folder, ignore_errors=True)  # it was killed, and the shards with it
        os._exit(1)

    async def supervised() -> None:
        launcher = Launcher(await Channel.open(control.dup()))
        replicas = range(sum(len(each.shard_addresses) for each in config.models.values()))
        supervisors = [LauncherSupervisor(replica, launcher) for replica in replicas]
        relay = asyncio.create_task(listen(launcher))
        await route(config, supervisors, [socket.socket(fileno=fd) for fd in fds], launcher.reload)
        relay.cancel()

    uvloop.run(supervised())
