"""Keys, adapters, reloads and kills at once, on two replicas of simulated shards.

Real shards would take hours to restart so often; test_chaos.py has those.
"""

import asyncio
import json
import os
import random
import signal
from collections import Counter

import aiohttp
import psutil
import pytest
from servers import SIMULATED, Server, completion, text_of, wait_until

from shardline_bench.random_adapter import write_adapter

MEMORY_CAP = 768 << 20  # of each process's private memory, which the kernel enforces
KEYS = ["heavy", "heavy", "heavy", "light", "private"]  # each client has one
ADAPTERS = ["a", "b", "c"]
CLIENTS = 80
CONFIG = """
max-queued-requests = {queued}
[keys.heavy]
secret = "heavy"
[keys.light]
secret = "light"
weight = {weight}
[keys.private]
secret = "private"
private-cache = true
"""
FLAGS = (
    "--num-replicas 2 --max-batch-size 32 --max-batch-total-tokens 768 --max-loras 2 "
    "--max-restarts 100000 --waiting-served-ratio 0 --served-model-name base"
)
JOBS = [
    completion([3 + n % 2] * 16 + [9 + n] * (3 * n), 2 + n, seed=n, temperature=1, model=model)
    for n in range(8)
    for model in ("base", "base", *ADAPTERS)
]


async def answer(session, job, key, stream):
    """None if it is refused."""
    body, headers = job | {"stream": stream}, {"x-api-key": key}
    async with session.post("/v1/completions", json=body, headers=headers) as reply:
        text = await reply.text()
    if reply.status == 429:
        return None
    assert reply.status == 200, text
    if not stream:
        return json.loads(text)["choices"][0]["text"]
    *events, done = (line[6:] for line in text.splitlines() if line.startswith("data: "))
    assert done == "[DONE]"
    return text_of(map(json.loads, events))


async def soak(server, config, requests, kills):
    counts, rng, numbers = Counter(), random.Random(0), iter(range(requests))

    async def client(key):
        for number in numbers:
            # Traffic must outlast the kills, however slow a restart is.
            while number > (counts["kills"] + 2) * requests / (kills + 1):  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            job, stream = rng.randrange(len(JOBS)), rng.random() < 0.5
            while (text := await answer(session, JOBS[job], key, stream)) is None:
                counts["refused"] += 1
                await asyncio.sleep(0.05)
            assert text == expected[job]
            counts["answered"] += 1

    def is_back(replica, restarts):
        metrics = server.metrics()
        is_up = metrics[f'shardline_replica_up{{replica="{replica}"}}']
        return is_up and metrics["shardline_restarts_total"] == restarts

    async def disturb():
        for kill in range(1, kills + 1):
            while counts["answered"] < kill * requests / (kills + 1):  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            config.write_text(CONFIG.format(queued=rng.randint(16, 64), weight=rng.randint(1, 4)))
            server.process.send_signal(signal.SIGHUP)
            replica = rng.randrange(2)
            os.kill(server.pid(f"shard-{replica}-0"), signal.SIGKILL)
            while not await asyncio.to_thread(is_back, replica, kill):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            counts["kills"] += 1

    async with aiohttp.ClientSession(server.url) as session:
        expected = [await answer(session, job, "light", False) for job in JOBS]
        assert len(set(expected)) == len({json.dumps(job) for job in JOBS})
        await asyncio.gather(disturb(), *(client(KEYS[n % len(KEYS)]) for n in range(CLIENTS)))
    return counts


@pytest.mark.parametrize(
    ("requests", "kills"), [(800, 3), pytest.param(100_000, 500, marks=pytest.mark.long)]
)
@pytest.mark.timeout(3600)
def test_nothing_is_lost(tiny, tmp_path, requests, kills):
    (config := tmp_path / "shardline.toml").write_text(CONFIG.format(queued=32, weight=1))
    adapters = ",".join(
        f"{name}={write_adapter(tmp_path / name, tiny, rank=4, seed=seed)}"
        for seed, name in enumerate(ADAPTERS)
    )
    flags = "--model-id", tiny, "--config", config, "--lora-adapters", adapters, *FLAGS.split()
    capped = "prlimit", f"--data={MEMORY_CAP}", *SIMULATED
    with Server(*flags, command=capped) as server:
        router = psutil.Process(server.pid("router"))
        before = router.memory_info().rss
        counts = asyncio.run(soak(server, config, requests, kills))
        wait_until(lambda: server.metrics()["shardline_concurrent_sequences"] == 0)
        metrics = server.metrics()
        print(dict(counts), "router MB:", before >> 20, router.memory_info().rss >> 20)
    failures = {name: n for name, n in metrics.items() if name.startswith("tgi_request_failure")}
    assert failures.pop('tgi_request_failure{err="overloaded"}') == counts["refused"]
    assert not any(failures.values())
    assert metrics["tgi_request_success"] == requests + len(JOBS)
    assert metrics["shardline_restarts_total"] == kills
    assert metrics['shardline_reloads_total{outcome="success"}'] == kills
    for stage in ("restart", "queue_adapter", "queue_share"):
        assert metrics[f'shardline_request_stage_seconds_sum{{stage="{stage}"}}'] > 0
    assert not server.survivors()
