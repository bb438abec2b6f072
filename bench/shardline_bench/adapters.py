"""What eight streams keep of the base model's throughput when each has an adapter of its own.

The workload is `chat8`. A server with adapters and one without take turns. Flags that are not
listed here go to both.
"""

import argparse
import asyncio
import json
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from time import perf_counter

import aiohttp

from shardline_bench.named import report
from shardline_bench.random_adapter import write_adapter
from shardline_bench.router.target import Target, server
from shardline_bench.workloads import WORKLOADS
from shardline_checkpoint.hub import locate
from shardline_proto.flags import ModelFlags

WORKLOAD = WORKLOADS["chat8"]
NAMES = [f"adapter-{index}" for index in range(WORKLOAD.clients)]


async def tokens_per_second(target: Target, models: Sequence[str | None]) -> float:
    """With a client for each of `models`. Prompts are new, so no prefix is cached."""
    prompts = WORKLOAD.prompts(random.Random())
    options = {"max_tokens": WORKLOAD.reply_tokens, "ignore_eos": True, "temperature": 0}

    async def client(model: str | None) -> None:
        while prompts:
            stream = {"stream": True, "stream_options": {"include_usage": True}}
            body = {"model": model, "prompt": prompts.pop(), **options, **stream}
            async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
                last = (await reply.read()).split(b"data: ")[-2]
            if json.loads(last).get("usage", {}).get("completion_tokens") != WORKLOAD.reply_tokens:
                raise SystemExit(f"a reply ended early, with {last.decode()}")

    async with aiohttp.ClientSession(f"http://127.0.0.1:{target.port}") as session:
        began = perf_counter()
        await asyncio.gather(*map(client, models))
        return WORKLOAD.counted_tokens / (perf_counter() - began)


async def compare(plain: Target, adapted: Target, runs: int) -> None:
    cases = {"eight adapters": NAMES, "one adapter": NAMES[:1] * len(NAMES)}
    none = [None] * len(NAMES)
    await tokens_per_second(adapted, NAMES)  # fills the slots
    base, speeds = [], {name: list[float]() for name in cases}
    for _ in range(runs):
        base.append(await tokens_per_second(plain, none))
        for name, models in cases.items():
            speeds[name].append(await tokens_per_second(adapted, models))
    report("base", tokens_per_s=median(base))
    for name, own in speeds.items():
        shares = [a / b for a, b in zip(own, base, strict=True)]
        figures = {"share": median(shares), "least": min(shares), "most": max(shares)}
        report(name, tokens_per_s=median(own), **figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model-id", default=ModelFlags.model_id)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--modules", nargs="+", default=(), help="by default all linear layers")
    parser.add_argument("--runs", type=int, default=7)
    options, flags = parser.parse_known_args()
    flags += "--model-id", options.model_id
    model = locate(options.model_id, None, None).folder
    with tempfile.TemporaryDirectory() as folder:
        for seed, name in enumerate(NAMES):
            write_adapter(Path(folder, name), model, options.rank, seed, options.modules)
        listed = ",".join(f"{name}={folder}/{name}" for name in NAMES)
        with server(*flags) as plain, server(*flags, "--lora-adapters", listed) as adapted:
            asyncio.run(compare(plain, adapted, options.runs))


if __name__ == "__main__":
    main()
