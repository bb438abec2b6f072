"""The two ways to apply load. Each sends as long as `turns` lasts, and then awaits its replies."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Iterator
from time import perf_counter
from typing import TypeVar

from shardline_bench.traffic.sample import Sample

T = TypeVar("T")
Send = Callable[[float], Coroutine[None, None, T]]  # takes the time at which it was due

_PAUSE_AFTER_FAILURE = 0.1  # or refused clients would spin, and slow what they measure


async def closed_loop(send: Send[Sample], clients: int, turns: Iterator[object]) -> None:
    """Each client sends its next request as soon as it has its reply."""

    async def client() -> None:
        for _ in turns:
            if (await send(perf_counter())).error:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(clients):
            tasks.create_task(client())


async def poisson(send: Send[T], rate: float, turns: Iterator[object], rng: random.Random) -> None:
    """Requests keep to their plan whatever the replies do, so a stall counts against them all."""
    due = perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for _ in turns:
            await asyncio.sleep(due - perf_counter())
            tasks.create_task(send(due))
            due += rng.expovariate(rate)
