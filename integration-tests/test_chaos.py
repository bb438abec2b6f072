"""Mixed and hostile traffic while ranks are killed. `make chaos` runs the long form."""

import json
import os
import random
import signal
import socket
from collections import Counter
from contextlib import suppress

import psutil
import pytest
from servers import Server, completion, text_of, wait_until

KINDS = {"plain": 6, "stream": 6, "pair": 2, "leave": 3, "stall": 0.3, "invalid": 2, "garbage": 1}
FLAGS = (
    "--num-shard 2 --max-batch-size 8 --max-queued-requests 14 --max-batch-total-tokens 512 "
    "--max-batch-prefill-tokens 48 --max-restarts 1000 --send-timeout 1 --max-top-n-tokens 300"
)
JOBS = [
    ([3 + n % 3] * 20 + [9 + n] * (n * 5), 4 + 3 * n, {"temperature": n % 2, "seed": n})
    for n in range(12)
]


def raw_request(server, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect(("127.0.0.1", server.client.base_url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def act(server, expected, stalled, seed):
    """Make one request, check its answer, and return what became of it."""
    rng = random.Random(seed)
    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    job = rng.randrange(len(JOBS))
    prompt, tokens, fields = JOBS[job]
    fields = fields | {"priority": rng.randint(-1, 1)}
    if kind == "garbage":
        body = rng.choice([b'{"prompt": ', rng.randbytes(50), b"[" * 5000])
        assert server.client.post("/v1/completions", content=body).status_code == 400
        return "garbage"
    if kind in ("leave", "stall"):
        large = {"logprobs": 300, "max_tokens": 60} if kind == "stall" else {}
        body = json.dumps(completion(prompt, tokens, stream=True, **fields) | large)
        connection = raw_request(server, body.encode())
        status = int(connection.recv(12, socket.MSG_WAITALL)[9:])
        assert status in (200, 429)
        stalled.append(connection) if kind == "stall" else connection.close()
        return "overloaded" if status == 429 else "abandoned"
    if kind == "invalid":
        fault = rng.choice([{"top_p": 2}, {"max_tokens": 10**6}, {"prompt": [10**6]}])
        reply = server.client.post("/v1/completions", json=completion(prompt, tokens) | fault)
        return {400: "validation", 429: "overloaded"}[reply.status_code]
    prompts = [prompt] * 2 if kind == "pair" else prompt
    reply = server.post_completion(prompts, tokens, stream=kind == "stream", **fields)
    if reply.status_code == 429:
        return "overloaded"
    if kind == "stream":
        events = [line[6:] for line in reply.text.splitlines() if line.startswith("data: ")]
        assert events.pop() == "[DONE]"
        assert text_of(map(json.loads, events)) == expected[job]
    else:
        assert reply.json()["choices"][0]["text"] == expected[job]
    return "success"


def served_after_retries(server, *arguments):
    """A refused client comes back, so that most of the requests reach the shards."""
    outcomes = [act(server, *arguments)]
    while outcomes[-1] == "overloaded":
        wait_until(lambda: server.metrics()["tgi_queue_size"] < 14)
        outcomes.append(act(server, *arguments))
    return outcomes


@pytest.mark.parametrize(
    ("requests", "kills"), [(300, 2), pytest.param(5000, 20, marks=pytest.mark.long)]
)
@pytest.mark.timeout(3000)
def test_every_request_is_answered_once_and_the_books_balance(tiny, clients, requests, kills):
    rng, stalled, outcomes, memory = random.Random(0), [], Counter(), []
    with Server("--model-id", tiny, *FLAGS.split()) as server:
        expected = [server.stream_text(prompt, tokens, **fields) for prompt, tokens, fields in JOBS]
        router = psutil.Process(server.pid("router"))
        share = requests // kills
        for kill in range(kills):
            seeds = iter(range(kill * share, (kill + 1) * share))

            def client(seeds=seeds):
                return [
                    o for s in seeds for o in served_after_retries(server, expected, stalled, s)
                ]

            target = server.metrics()["tgi_request_success"] + rng.randint(1, share // 4)
            running = [clients.submit(client) for _ in range(24)]
            wait_until(lambda target=target: server.metrics()["tgi_request_success"] >= target)
            os.kill(server.pid(f"shard-{rng.randrange(2)}"), signal.SIGKILL)
            outcomes.update(outcome for each in running for outcome in each.result())
            memory.append(router.memory_info().rss / 1e6)

        def balanced():
            metrics = server.metrics()
            failed = sum(n for name, n in metrics.items() if name.startswith("tgi_request_failure"))
            return (
                metrics["tgi_request_count"] == metrics["tgi_request_success"] + failed and metrics
            )

        metrics = wait_until(balanced)  # with the stalled readers still connected
        for connection in stalled:
            with suppress(OSError):
                connection.close()

    def failed(kind):
        return metrics[f'tgi_request_failure{{err="{kind}"}}']

    print(dict(outcomes), "router MB after each kill:", [round(each, 1) for each in memory])
    assert outcomes.total() - outcomes["overloaded"] == requests
    assert metrics["tgi_request_count"] == len(JOBS) + outcomes.total() - outcomes["garbage"]
    assert failed("overloaded") == outcomes["overloaded"] > 0
    assert failed("validation") == outcomes["validation"] > 0
    assert failed("generation") == failed("incomplete") == failed("unavailable") == 0
    assert 0 < failed("dropped") <= outcomes["abandoned"]
    assert metrics["shardline_restarts_total"] == kills
    assert metrics["shardline_preemptions_total"] > 0
    for gauge in ("tgi_queue_size", "tgi_batch_current_size", "tgi_batch_current_max_tokens"):
        assert metrics[gauge] == 0
    assert metrics["shardline_concurrent_sequences"] == 0
    assert not server.survivors()
