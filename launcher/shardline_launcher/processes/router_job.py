"""What the router's process runs. Its heavy imports happen there, never in the launcher."""

import asyncio
import os
import resource
import shutil
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from shardline_checkpoint.errors import SetupError
from shardline_launcher.processes.control import Channel, Message
from shardline_router.config import RouterConfig

if TYPE_CHECKING:
    from shardline_proto.handshake import Handshake
    from shardline_router.transport.link import Supervisor


def run_router(
    config: RouterConfig,
    supervise: Callable[[], Awaitable[Sequence["Supervisor"]]],
    http: list[socket.socket],
    metrics: list[socket.socket],
    on_draining: Callable[[], None] = lambda: None,
) -> None:
    """Become the router, until it has drained."""
    import uvloop

    from shardline_router.errors import CannotServe
    from shardline_router.main import serve

    async def route() -> None:
        await serve(config, await supervise(), http, metrics, on_draining)

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # for --max-connections
    try:
        uvloop.run(route())
    except CannotServe as error:
        raise SetupError(str(error)) from None


@dataclass(frozen=True)
class RouterJob:
    config: RouterConfig
    http_fds: tuple[int, ...]
    metrics_fds: tuple[int, ...]
    run_folder: Path

    def run(self, control: socket.socket) -> None:
        relays = []  # the loop keeps only a weak reference to a task

        async def supervise() -> list[LauncherSupervisor]:
            channel = await Channel.open(control.dup())
            replicas = range(sum(len(each.shard_addresses) for each in self.config.models.values()))
            supervisors = [LauncherSupervisor(replica, channel) for replica in replicas]
            relays.append(asyncio.create_task(self._relay(channel, supervisors)))
            return supervisors

        http = [socket.socket(fileno=fd) for fd in self.http_fds]
        metrics = [socket.socket(fileno=fd) for fd in self.metrics_fds]
        run_router(self.config, supervise, http, metrics)

    async def _relay(self, channel: Channel, supervisors: list["LauncherSupervisor"]) -> None:
        while message := await channel.receive():
            supervisors[message.replica].inbox.put_nowait(message)
        # The launcher was killed, and the shards with it.
        shutil.rmtree(self.run_folder, ignore_errors=True)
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

    def restart(self) -> None:
        self._channel.send(Message("restart", self._replica))
