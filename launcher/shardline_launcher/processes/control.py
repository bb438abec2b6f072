"""What the launcher and its children tell each other, as lines of JSON on a socket pair."""

import asyncio
import json
import socket
from contextlib import suppress
from typing import Literal, NamedTuple, Self


class Message(NamedTuple):
    # To the router: a replica's shards have `started`, or one has `died`; `reload`.
    # From the router: `kill` or `restart` a replica. From any child, as its last word: `failed`.
    kind: Literal["started", "died", "kill", "restart", "failed", "reload"]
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
