"""Times a standard workload with the code of `shardline bench`, and checks that it was all done."""

import asyncio
import random
from dataclasses import dataclass, replace

from shardline_bench.traffic.client import Asking, connect
from shardline_bench.traffic.figures import summarise
from shardline_bench.traffic.openai import Completions
from shardline_bench.traffic.prompts import Prompt
from shardline_bench.traffic.sample import LoadError, Sample
from shardline_bench.traffic.windows import Level, Load, Method
from shardline_bench.workloads import Workload


@dataclass(frozen=True)
class Measurement:
    seconds: float
    tokens_per_second: float
    first_token_seconds: float  # the median
    longest_pause_seconds: float  # between two chunks of one reply


def measure(url: str, workload: Workload) -> Measurement:
    """Prompts are new on every call, so nothing is served from an earlier call's cache."""
    return asyncio.run(_measure(url, workload))


async def _measure(url: str, workload: Workload) -> Measurement:
    rng = random.Random()
    warm_up = replace(workload, requests=1, prompt_tokens=8, prefix_tokens=0, reply_tokens=4)
    # llama.cpp may close a connection after a stream, just as the next request is written to it.
    async with connect(url, keep_alive=False) as client:
        api = Completions(client, Asking())
        await api.discover()
        for each in (warm_up, workload):
            prompts = [Prompt(ids, each.reply_tokens) for ids in each.prompts(rng)]
            level = Level(api, Load("concurrency", each.clients), Method(requests=each.requests))
            run = await level.run(iter(prompts), rng)
            for sample in run.windows[0].samples:
                _check(url, each, sample)
    figures = summarise(run)
    return Measurement(
        figures.seconds,
        workload.counted_tokens / figures.seconds,
        figures.latency_ms["first_token"]["p50"] / 1000,
        figures.latency_ms.get("between_chunks", {}).get("max", 0.0) / 1000,
    )


def _check(url: str, workload: Workload, sample: Sample) -> None:
    if sample.error:
        raise LoadError(f"{url} failed with {sample.error}: {sample.detail}")
    asked = (workload.prompt_tokens, workload.reply_tokens)
    if (counts := (sample.prompt_tokens, sample.output_tokens)) != asked:
        raise LoadError(
            f"{url} was asked for {asked[0]} tokens in and {asked[1]} out, but reports {counts}"
        )
