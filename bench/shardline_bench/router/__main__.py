"""python -m shardline_bench.router [streams overload backlog replicas]: one JSON line a result."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from time import perf_counter

import uvloop

from shardline_bench.named import chosen, report
from shardline_bench.router.simulated_shard import STEP_SECONDS
from shardline_bench.router.target import Reading, Target, server
from shardline_bench.traffic.arrivals import poisson
from shardline_launcher.processes.descriptors import raise_file_limit

PROMPT = "Tell me a long story about a lighthouse keeper and the sea. " * 5
WARM_UP_SECONDS = 2.0
WINDOW_SECONDS = 6.0
VOCABULARY_SECONDS = 8.0  # until nearly every token has been decoded once, which is slow
ACCEPTED = "tgi_request_input_length_count"
ROOMY = ("--max-concurrent-requests", 20_000, "--max-connections", 20_000)

simulated_server = partial(server, command="shardline_bench.router.simulated_server")


def p99_ms(seconds: list[float]) -> float:
    return 1e3 * sorted(seconds)[int(0.99 * len(seconds))]


@asynccontextmanager
async def background(*loads: Awaitable[object]) -> AsyncIterator[None]:
    tasks = [asyncio.ensure_future(load) for load in loads]
    try:
        yield
    finally:
        for task in tasks:
            if not task.cancel():
                task.result()
        await asyncio.wait(tasks)


async def client(target: Target, index: int, clients: int, tokens: int, stream: bool) -> None:
    # The first replies differ in length, so that the clients do not stay in step.
    length = 1 + tokens * index // clients
    for turn in count():
        status = await target.complete(f"{index} {turn} {PROMPT}", length, stream=stream)
        if status != 200:
            raise SystemExit(f"HTTP {status}")
        length = tokens


async def closed_loop(
    target: Target, clients: int, tokens: int, warm_up: float = WARM_UP_SECONDS
) -> Reading:
    loads = (client(target, index, clients, tokens, stream=True) for index in range(clients))
    async with background(*loads):
        await asyncio.sleep(warm_up)
        return await target.window(WINDOW_SECONDS)


async def streams() -> None:
    """256 streams a replica, of 512 tokens each: do the shards ever wait for the router?"""
    for groups in (1, 2, 4):
        flags = ("--waiting-served-ratio", 0, "--num-replicas", groups)
        with simulated_server(*ROOMY, *flags) as target:
            window = await closed_loop(target, 256 * groups, 512, VOCABULARY_SECONDS)
        report(
            "streams",
            replicas=groups,
            shards_busy=window.busy_seconds / window.seconds / groups,
            tokens_per_s=window.tokens / window.seconds,
            router_us_per_token=1e6 * window.cpu_seconds / window.tokens,
            router_ceiling_tokens_per_s=window.tokens / window.cpu_seconds,
        )


async def overload() -> None:
    """Shorter replies raise the sustainable rate, and so the refusals a second."""
    for tokens in (256, 64):
        await overload_with(tokens)


async def overload_with(tokens: int, batch: int = 32) -> None:
    """Poisson arrivals at ten times what the batch can serve, beside two probes."""
    rate = 10 * batch / (tokens * STEP_SECONDS)
    waits: dict[object, list[float]] = {200: [], 429: [], "/health": [], "/metrics": []}

    async def request(planned: float) -> None:
        status = await target.complete(PROMPT, tokens)
        waits[status].append(perf_counter() - planned)

    async def probe(path: str) -> None:
        while True:
            began = perf_counter()
            if (await target.get(path))[9:12] != b"200":
                raise SystemExit(f"{path} failed under load")
            waits[path].append(perf_counter() - began)
            await asyncio.sleep(0.05)

    with simulated_server("--max-batch-size", batch, "--max-queued-requests", 64) as target:
        peak = await closed_loop(target, clients=2 * batch, tokens=tokens)
        arrivals = poisson(request, rate, count(), random.Random(0))
        async with background(arrivals, probe("/health"), probe("/metrics")):
            await asyncio.sleep(WARM_UP_SECONDS)
            loaded = await target.window(2 * WINDOW_SECONDS)
    report(
        "overload",
        reply_tokens=tokens,
        offered_requests_per_s=rate,
        share_of_peak=loaded.tokens / loaded.seconds / (peak.tokens / peak.seconds),
        refusal_p99_ms=p99_ms(waits[429]),
        health_p99_ms=p99_ms(waits["/health"]),
        metrics_p99_ms=p99_ms(waits["/metrics"]),
    )


async def backlog() -> None:
    """The router's time a step and its memory, as the queue and then the prompts grow tenfold."""
    for queued, prompt_length in ((100, 64), (1000, 64), (10_000, 64), (100, 640), (100, 6400)):
        with simulated_server(*ROOMY, "--max-batch-size", 32) as target:
            idle = target.resident_bytes()
            rng = random.Random(0)

            async def hold(index: int, rng: random.Random = rng, size: int = prompt_length) -> None:
                await asyncio.sleep(index / 2000)
                await target.complete(rng.choices(range(300, 30_000), k=size), 1700)

            async with background(*map(hold, range(32 + queued))):
                while await target.metric(ACCEPTED) != [32 + queued]:  # noqa: ASYNC110
                    await asyncio.sleep(0.2)
                await asyncio.sleep(1)
                window = await target.window(WINDOW_SECONDS / 2)
                report(
                    "backlog",
                    queued=(await target.metric("tgi_queue_size"))[0],
                    prompt_tokens=prompt_length,
                    router_ms_per_step=1e3 * window.cpu_seconds / window.steps,
                    extra_megabytes=(target.resident_bytes() - idle) / 1e6,
                )


async def replicas() -> None:
    """One replica against four, each with a batch of 32 and a full queue."""
    rates = []
    for groups in (1, 4):
        flags = ("--max-batch-size", 32, "--num-replicas", groups)
        with simulated_server(*ROOMY, *flags) as target:
            window = await closed_loop(target, clients=64 * groups, tokens=256)
        rates.append(window.tokens / window.seconds)
    report("replicas", one_tokens_per_s=rates[0], four_over_one=rates[1] / rates[0])


def main() -> None:
    benchmarks = {each.__name__: each for each in (streams, overload, backlog, replicas)}
    raise_file_limit()
    for name in chosen(__doc__, benchmarks):
        uvloop.run(benchmarks[name]())


if __name__ == "__main__":
    main()
