"""What the router's process runs. Its heavy imports happen there, never in the launcher."""

import asyncio
import os
import resource
import shutil
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from shardline_checkpoint.errors import SetupError
from shardline_launcher.processes.control import Channel, Message
from shardline_router.config import RouterConfig

if TYPE_CHECKING:
    from shardline_proto.handshake import Handshake
    from shardline_router.transport.link import Supervisor


async def route(
    config: RouterConfig,
    supervisors: Sequence["Supervisor"],
    listeners: list[socket.socket],
    reload: asyncio.Event,
    on_draining: Callable[[], None] = lambda: None,
) -> None:
    """Be the router, until it has drained. Listeners after the first are for metrics."""
    from shardline_router.errors import CannotServe
    from shardline_router.main import serve

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # for --max-connections
    try:
        await serve(config, supervisors, listeners[:1], listeners[1:], reload, on_draining)
    except CannotServe as error:
        raise SetupError(str(error)) from None


def run_router(config: RouterConfig, fds: list[int], folder: Path, control: socket.socket) -> None:
    import uvloop

    async def supervised() -> None:
        channel = await Channel.open(control.dup())
        replicas = range(sum(len(each.shard_addresses) for each in config.models.values()))
        supervisors = [LauncherSupervisor(replica, channel) for replica in replicas]
        reload = asyncio.Event()
        relay = asyncio.create_task(_relay(channel, supervisors, reload, folder))
        await route(config, supervisors, [socket.socket(fileno=fd) for fd in fds], reload)
        relay.cancel()

    uvloop.run(supervised())


async def _relay(
    channel: Channel, supervisors: list["LauncherSupervisor"], reload: asyncio.Event, folder: Path
) -> None:
    while message := await channel.receive():
        if message.kind == "reload":
            reload.set()
        else:
            supervisors[message.replica].inbox.put_nowait(message)
    # The launcher was killed, and the shards with it.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


class LauncherSupervisor:
    """The router's Supervisor of one replica: it asks the launcher."""

    start_seconds = 0.0
    handshake: "Handshake | None" = None  # the sockets are in a private folder
    trusted_certificates: bytes | None = None

    def __init__(self, replica: int, channel: Channel) -> None:
        self.inbox: asyncio.Queue[Message] = asyncio.Queue()
        self._replica = replica
        self._channel = channel

    async def started(self) -> None:
        while (await self.inbox.get()).kind != "started":
            pass

    async def died(self) -> str:
        return (await self.inbox.get()).text

    def kill(self) -> None:
        self._channel.send(Message("kill", self._replica))

    def restart(self) -> None:
        self._channel.send(Message("restart", self._replica))
