"""A server, real or simulated, and a client light enough to share two cores with it."""

import asyncio
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter


class _Call(asyncio.Protocol):
    """One request on a connection of its own. The reply is kept only if it is asked for."""

    def __init__(self, request: bytes, keep: bool) -> None:
        self.closed = asyncio.get_running_loop().create_future()
        self.reply = bytearray()
        self._request = request
        self._keep = keep

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        transport.write(self._request)  # type: ignore[attr-defined]

    def data_received(self, data: bytes) -> None:
        if self._keep or not self.reply:
            self.reply += data

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.closed.done():
            self.closed.set_result(None)


@dataclass(frozen=True)
class Reading:
    """A server's counters at one moment. The difference of two covers the time between."""

    seconds: float
    cpu_seconds: float  # of the router, over all its threads
    busy_seconds: float  # of the shards, summed over the replicas
    steps: float
    tokens: float

    def __sub__(self, earlier: "Reading") -> "Reading":
        return Reading(**{name: now - vars(earlier)[name] for name, now in vars(self).items()})


@dataclass(frozen=True)
class Target:
    port: int
    router_pid: int
    pids: list[int]  # of the launcher, the router and the shards

    async def get(self, path: str) -> bytearray:
        return await self._call(f"GET {path}", b"", keep=True)

    async def complete(self, prompt: str | list[int], tokens: int, *, stream: bool = True) -> int:
        """Read a completion to its end, and return the status."""
        body = {"prompt": prompt, "max_tokens": tokens, "stream": stream, "ignore_eos": True}
        reply = await self._call("POST /v1/completions", json.dumps(body).encode(), keep=False)
        return int(reply[9:12])

    async def metric(self, *names: str) -> list[float]:
        """Each one summed over its labels."""
        text = (await self.get("/metrics")).decode()
        series = (re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE) for name in names)
        return [sum(map(float, values)) for values in series]

    async def read(self) -> Reading:
        counters = await self.metric(
            "tgi_batch_forward_duration_sum",
            "tgi_batch_inference_success",
            "tgi_request_skipped_tokens_count",  # one for each sequence and step
        )
        user, system = self._status()[11:13]
        cpu_seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
        return Reading(perf_counter(), cpu_seconds, *counters)

    async def window(self, seconds: float) -> Reading:
        before = await self.read()
        await asyncio.sleep(seconds)
        return await self.read() - before

    def resident_bytes(self) -> int:
        return int(self._status()[21]) * os.sysconf("SC_PAGE_SIZE")

    def _status(self) -> list[str]:
        return Path(f"/proc/{self.router_pid}/stat").read_text().rpartition(")")[2].split()

    async def _call(self, line: str, body: bytes, keep: bool) -> bytearray:
        head = f"{line} HTTP/1.1\r\nhost: x\r\nconnection: close\r\ncontent-length: {len(body)}"
        request = f"{head}\r\n\r\n".encode() + body
        transport, call = await asyncio.get_running_loop().create_connection(
            lambda: _Call(request, keep), "127.0.0.1", self.port
        )
        try:
            await call.closed
        finally:
            transport.abort()
        return call.reply


@contextmanager
def server(*flags: object, command: str = "shardline_launcher serve") -> Iterator[Target]:
    """`command` is a module and its first arguments."""
    words = [*command.split(), "--hostname", "127.0.0.1", "--port", 0, "-g", 0, *flags]
    argv = [sys.executable, "-m", *map(str, words)]
    with subprocess.Popen(argv, stderr=subprocess.PIPE) as process, ThreadPoolExecutor() as pool:
        assert process.stderr is not None
        try:
            log = b""
            while b"Connected" not in log:
                if not (line := process.stderr.readline()):
                    raise SystemExit(f"the server did not start:\n{log.decode()}")
                log += line
            pool.submit(process.stderr.read)  # to its end: a full pipe would block it
            (port,) = re.findall(rb"Serving .* at http://\S+:(\d+)", log)
            router, *shards = map(int, re.findall(rb"Started \S+, process (\d+)", log))
            yield Target(int(port), router, [process.pid, router, *shards])
        finally:
            process.terminate()
