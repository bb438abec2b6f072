"""What the launcher and its children tell each other, as lines of JSON on a socket pair."""

import asyncio
import json
import socket
from contextlib import suppress
from typing import Literal, NamedTuple, Self

# The router's calls of its Replacer, whose text is their arguments as JSON.
Call = Literal["prepare", "successor", "stop", "release"]
ToLauncher = Call | Literal["kill", "restart", "failed"]  # any child's last word may be `failed`
ToRouter = Literal["started", "died", "reload", "answer", "refused"]


class Message(NamedTuple):
    kind: ToLauncher | ToRouter
    replica: int = 0
    text: str = ""

    def encode(self) -> bytes:
        return json.dumps(self._replace(text=self.text[:4000])).encode() + b"\n"


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(message.encode())

    async def receive(self) -> Message | None:
        """None once the other process is gone."""
        with suppress(ConnectionError):
            if (line := await self._reader.readline()).endswith(b"\n"):
                return Message(*json.loads(line))
        return None

    def close(self) -> None:
        self._writer.close()
