"""The launcher, as the router's process sees it."""

import asyncio
import json
from collections import defaultdict
from typing import Any

from shardline_checkpoint.errors import SetupError
from shardline_launcher.processes.control import Call, Channel, Message
from shardline_proto.handshake import Handshake
from shardline_router.transport.link import Prepared, Replacer, Supervisor


class Launcher:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.reload = asyncio.Event()
        self.news: dict[int, asyncio.Queue[Message]] = defaultdict(asyncio.Queue)  # by replica
        self._answers: asyncio.Queue[Message] = asyncio.Queue()

    async def listen(self) -> None:
        """Until the launcher is gone."""
        while message := await self.channel.receive():
            if message.kind == "reload":
                self.reload.set()
            elif message.kind in ("answer", "refused"):
                self._answers.put_nowait(message)
            else:
                self.news[message.replica].put_nowait(message)

    async def call(self, name: Call, replica: int, *arguments: object) -> Any:
        self.channel.send(Message(name, replica, json.dumps(arguments, ensure_ascii=False)))
        answer = await self._answers.get()
        if answer.kind == "refused":
            raise SetupError(answer.text)
        return json.loads(answer.text)


class LauncherSupervisor:
    """The router's Supervisor and Replacer of one replica."""

    start_seconds = 0.0
    handshake: Handshake | None = None  # the sockets are in a private folder
    trusted_certificates: bytes | None = None

    def __init__(self, replica: int, launcher: Launcher) -> None:
        self.replacer: Replacer | None = self
        self._replica = replica
        self._launcher = launcher
        self._news = launcher.news[replica]

    async def started(self) -> None:
        while (await self._news.get()).kind != "started":
            pass

    async def died(self) -> str:
        return (await self._news.get()).text

    def kill(self) -> None:
        self._launcher.channel.send(Message("kill", self._replica))

    def restart(self) -> None:
        self._launcher.channel.send(Message("restart", self._replica))

    async def prepare(self, source: str, revision: str | None, cache: tuple[int, int]) -> Prepared:
        arguments = source, revision, cache
        return Prepared(*await self._launcher.call("prepare", self._replica, *arguments))

    async def successor(self, weights: int | None) -> tuple[tuple[str, ...], Supervisor]:
        replica, addresses = await self._launcher.call("successor", self._replica, weights)
        return tuple(addresses), LauncherSupervisor(replica, self._launcher)

    async def stop(self) -> None:
        await self._launcher.call("stop", self._replica)
        del self._launcher.news[self._replica]

    async def release(self) -> None:
        await self._launcher.call("release", self._replica)
