"""Holds one level of load until its figures settle, in the manner of Triton's perf_analyzer."""

import asyncio
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from time import perf_counter
from typing import Literal, NamedTuple

from shardline_bench.traffic.arrivals import closed_loop, poisson
from shardline_bench.traffic.client import Api, Statistics
from shardline_bench.traffic.prompts import Prompt
from shardline_bench.traffic.sample import LoadError, Sample

SETTLED = 3  # windows that must agree, and are then reported together


class Load(NamedTuple):
    kind: Literal["concurrency", "rate"]
    amount: float  # clients, or requests a second


@dataclass(frozen=True, kw_only=True)
class Method:
    requests: int | None = None  # send exactly this many, in place of all the rest
    warm_up: float = 2.0
    window: float = 5.0
    stability: float = 0.1
    max_windows: int = 10


@dataclass
class Window:
    began: float
    ended: float = 0.0
    sent: int = 0
    awaited: int = 0  # requests that were sent before it began, and have not ended
    samples: list[Sample] = field(default_factory=list)  # the requests that ended in it
    statistics: tuple[Statistics, Statistics] = ({}, {})  # at its two ends

    @property
    def successes(self) -> list[Sample]:
        return [sample for sample in self.samples if not sample.error]


class Run(NamedTuple):
    load: Load
    windows: list[Window]
    stable: bool | None  # None under a fixed count of requests
    kept_up: bool  # replies came as fast as requests were sent


class Level:
    """One load on one server. `on_reply` is told how many windows have closed, warm-up included."""

    def __init__(
        self, api: Api, load: Load, method: Method, on_reply: Callable[[int], None] = lambda _: None
    ) -> None:
        self._api = api
        self._load = load
        self._method = method
        self._on_reply = on_reply
        self._windows: list[Window] = []
        self._closed: asyncio.Queue[Window] = asyncio.Queue()

    async def run(self, prompts: Iterator[Prompt], rng: random.Random) -> Run:
        try:
            if self._method.requests:
                return await self._run_counted(prompts, rng, self._method.requests)
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(self._send(prompts, rng, count()))
                run = await self._settle()
                sending.cancel()
            return run
        except* LoadError as errors:
            first: BaseException = errors
            while isinstance(first, BaseExceptionGroup):
                first = first.exceptions[0]
        raise first

    async def _run_counted(self, prompts: Iterator[Prompt], rng: random.Random, total: int) -> Run:
        before = await self._api.statistics()
        await self._send(prompts, rng, iter(range(total)))
        (window,) = self._windows
        window.ended = window.samples[-1].ended
        window.statistics = before, await self._api.statistics()
        return Run(self._load, [window], stable=None, kept_up=True)

    async def _settle(self) -> Run:
        await self._closed.get()  # the warm-up
        before, method = await self._api.statistics(), self._method
        measured: list[Window] = []
        while True:
            measured.append(window := await self._closed.get())
            window.statistics = before, (before := await self._api.statistics())
            last = measured[-SETTLED:]
            stable = is_stable(self._load, last, method.stability)
            if stable or len(measured) == method.max_windows:
                return Run(self._load, last, stable, kept_up(last, method.stability))

    async def _send(
        self, prompts: Iterator[Prompt], rng: random.Random, turns: Iterator[object]
    ) -> None:
        async def send(planned: float) -> Sample:
            self._windows[-1].sent += 1
            self._take(sample := await self._api.send(prompts, planned))
            return sample

        self._windows.append(Window(perf_counter()))
        if self._load.kind == "rate":
            await poisson(send, self._load.amount, turns, rng)
        else:
            await closed_loop(send, int(self._load.amount), turns)

    def _take(self, sample: Sample) -> None:
        """A window closes on a reply, after whole rounds: clients in step would skew any other.

        Refusals come at once, so they alone close none while slower replies are on their way.
        """
        window, method = self._windows[-1], self._method
        window.samples.append(sample)
        window.awaited -= sample.sent < window.began
        least = method.window if len(self._windows) > 1 else method.warm_up
        round_size = self._load.amount if self._load.kind == "concurrency" else 1
        is_due = not method.requests and sample.ended - window.began >= least
        is_whole = len(window.samples) % round_size == 0
        if is_due and is_whole and (not window.awaited or window.successes):
            window.ended = sample.ended
            self._closed.put_nowait(window)
            in_flight = sum(each.sent - len(each.samples) for each in self._windows)
            self._windows.append(Window(sample.ended, awaited=in_flight))
        self._on_reply(len(self._windows) - 1)


def is_stable(load: Load, windows: list[Window], tolerance: float) -> bool:
    """Under Poisson arrivals throughput wavers by chance, so it need only keep up with them."""
    if len(windows) < SETTLED or not all(window.successes for window in windows):
        return False
    latencies = [fmean(sample.latency for sample in each.successes) for each in windows]
    rates = [len(each.successes) / (each.ended - each.began) for each in windows]
    if load.kind == "rate":
        return _agree(latencies, tolerance) and kept_up(windows, tolerance)
    return _agree(latencies, tolerance) and _agree(rates, tolerance)


def kept_up(windows: list[Window], tolerance: float) -> bool:
    sent, ended = sum(each.sent for each in windows), sum(len(each.samples) for each in windows)
    return sent - ended <= max(tolerance * sent, 2)


def _agree(values: list[float], tolerance: float) -> bool:
    return max(values) <= (1 + tolerance) * min(values)
