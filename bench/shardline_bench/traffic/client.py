"""Sends one request and times its reply. An Api says what to send and how to read it."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import aiohttp

from shardline_bench.traffic.prompts import Prompt
from shardline_bench.traffic.sample import LoadError, Sample, parse_server_timing, printable

_DETAIL = 300  # characters kept of a server's error

Statistics = dict[str, tuple[int, int]]  # for each stage, a running count and its nanoseconds


@dataclass(frozen=True, kw_only=True)
class Asking:
    """What every request of a run has in common."""

    model: str | None = None  # None takes the server's first
    max_tokens: int = 128
    ignore_eos: bool = True
    stream: bool = True
    rows: int = 1
    shapes: Mapping[str, list[int]] = field(default_factory=dict)
    extra: Mapping[str, object] = field(default_factory=dict)


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.url = url
        self._session = session

    async def read(self, path: str, method: str = "GET") -> Any:
        try:
            async with self._session.request(method, self.url + path) as response:
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = printable(str(error)) or "no reply within --timeout"
            raise LoadError(f"cannot reach {self.url}{path}: {cause}") from None
        if response.status == 200:
            with suppress(ValueError):
                return json.loads(text)
        raise LoadError(f"{self.url}{path} answered {response.status}: {printable(text[:_DETAIL])}")

    async def send(self, api: "Api", body: bytes, planned: float) -> Sample:
        sample = Sample(planned, perf_counter())
        try:
            async with await self._post(api.path, body) as response:
                await _receive(response, api, sample)
        except TimeoutError:
            sample.error, sample.detail = "timeout", "no whole reply within --timeout"
        except (aiohttp.ClientError, OSError) as error:
            sample.error, sample.detail = "connection", str(error)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            sample.error, sample.detail = "bad reply", repr(error)
        sample.ended, sample.detail = perf_counter(), printable(sample.detail[:_DETAIL])
        return sample

    async def _post(self, path: str, body: bytes) -> aiohttp.ClientResponse:
        """A server may have closed a connection that it let us keep. The lost time counts."""
        try:
            return await self._session.post(self.url + path, data=body)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
            return await self._session.post(self.url + path, data=body)


class Api(ABC):
    path: str
    model: str
    can_stream = True
    marks_the_end = False  # of a stream, so that one which was cut short can be told

    def __init__(self, client: Client, asking: Asking) -> None:
        self.client = client
        self.asking = asking

    @abstractmethod
    async def discover(self) -> None:
        """Ask the server what is needed to form requests."""

    @abstractmethod
    def body(self, prompts: Iterator[Prompt]) -> dict[str, object]: ...

    def take(self, message: Any, sample: Sample) -> bool:
        """Note one event or a whole JSON reply. Return whether it brought new output."""
        return False

    async def statistics(self) -> Statistics:
        """The server's own totals, for one that sends no Server-Timing."""
        return {}

    async def send(self, prompts: Iterator[Prompt], planned: float) -> Sample:
        body = json.dumps({**self.body(prompts), **self.asking.extra}).encode()
        return await self.client.send(self, body, planned)


@asynccontextmanager
async def connect(
    url: str, key: str | None = None, patience: float = 600, keep_alive: bool = True
) -> AsyncIterator[Client]:
    """A proxy would be timed too, so none is used."""
    headers = {"content-type": "application/json", "prefer": "server-timing"}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not keep_alive),
        headers=headers | ({"authorization": f"Bearer {key}"} if key else {}),
        timeout=aiohttp.ClientTimeout(total=patience),
    ) as session:
        yield Client(session, url)


async def _receive(response: aiohttp.ClientResponse, api: Api, sample: Sample) -> None:
    sample.stages = parse_server_timing(",".join(response.headers.getall("server-timing", ())))
    if response.status != 200:
        sample.error = f"HTTP {response.status}"
        sample.detail = await response.text(errors="replace")
    elif api.can_stream and api.asking.stream:
        await _receive_stream(response, api, sample)
    else:
        content = await response.read()
        if response.content_type != "application/octet-stream":  # KServe's binary tensors
            api.take(json.loads(content), sample)


async def _receive_stream(response: aiohttp.ClientResponse, api: Api, sample: Sample) -> None:
    rest = b""
    async for data in response.content.iter_any():
        now, (*lines, rest) = perf_counter(), (rest + data).split(b"\n")
        for line in filter(None, lines):
            _take_line(line, now, api, sample)
    _take_line(rest, perf_counter(), api, sample)
    if sample.error:
        return
    if not sample.chunks:
        if not sample.output_tokens:
            raise ValueError("the stream ended with no output")
        sample.chunks.append(perf_counter())  # its tokens had no text
    if api.marks_the_end and not sample.is_finished:  # it would pass for a quick success
        sample.error, sample.detail = "cut short", "the stream had no finish_reason and no [DONE]"


def _take_line(line: bytes, now: float, api: Api, sample: Sample) -> None:
    name, _, value = line.partition(b":")
    if name == b"data" and value.strip() == b"[DONE]":
        sample.is_finished = True
    elif name == b"data":
        message = json.loads(value)
        if message.get("error"):
            sample.error, sample.detail = "error in mid-stream", str(message["error"])
        elif api.take(message, sample):
            sample.chunks.append(now)
    elif line.startswith(b": server-timing:"):
        sample.stages = parse_server_timing(value.partition(b":")[2].decode())
