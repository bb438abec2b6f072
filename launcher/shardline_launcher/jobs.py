"""What each child runs. The heavy imports happen in `run`, and so never in the launcher."""

import asyncio
import ctypes
import os
import resource
import shutil
import signal
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from shardline_launcher.control import Channel, Message
from shardline_router.config import RouterConfig
from shardline_shards.config import ShardConfig
from shardline_shards.errors import SetupError

PR_SET_PDEATHSIG = 1


class Job(Protocol):
    def run(self, control: socket.socket) -> None: ...


@dataclass(frozen=True)
class ShardJob:
    config: ShardConfig
    launcher_pid: int

    def run(self, control: socket.socket) -> None:
        # A service manager signals every process, but shards must outlast the router's draining.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == self.launcher_pid:
            self.serve()

    def serve(self) -> None:
        from shardline_shards.main import run

        run(self.config)


@dataclass(frozen=True)
class RouterJob:
    config: RouterConfig
    http_fds: tuple[int, ...]
    metrics_fds: tuple[int, ...]
    run_folder: Path

    def run(self, control: socket.socket) -> None:
        import uvloop

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # for --max-connections
        uvloop.run(self._serve(control.dup()))

    async def _serve(self, control: socket.socket) -> None:
        from shardline_router.engine import CannotServe
        from shardline_router.main import serve

        channel = await Channel.open(control)
        supervisors = [
            LauncherSupervisor(i, channel) for i in range(len(self.config.shard_addresses))
        ]
        relay = asyncio.create_task(self._relay(channel, supervisors))
        http = [socket.socket(fileno=fd) for fd in self.http_fds]
        metrics = [socket.socket(fileno=fd) for fd in self.metrics_fds]
        try:
            await serve(self.config, supervisors, http, metrics)
        except CannotServe as error:
            raise SetupError(str(error)) from None
        finally:
            relay.cancel()

    async def _relay(self, channel: Channel, supervisors: list["LauncherSupervisor"]) -> None:
        while message := await channel.receive():
            supervisors[message.replica].inbox.put_nowait(message)
        # The launcher was killed, and the shards with it.
        shutil.rmtree(self.run_folder, ignore_errors=True)
        os._exit(1)


class LauncherSupervisor:
    """The router's Supervisor of one replica: it asks the launcher."""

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
