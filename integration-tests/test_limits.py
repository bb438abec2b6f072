"""The example of docs/limits.md, and the other limits, through real processes."""

import json
import socket
from collections import Counter
from contextlib import ExitStack

import pytest
from servers import BIN, Server, completion, wait_until

IDLE = {
    "tgi_batch_current_size": 0,
    "tgi_queue_size": 0,
    "tgi_batch_current_max_tokens": 0,
    "shardline_concurrent_sequences": 0,
}


@pytest.fixture(scope="module")
def queue_of_20():
    with Server("--num-shard", 2, "--max-batch-size", 10, "--max-queued-requests", 20) as server:
        yield server


def growth(before, after, series):
    return after[series] - before[series]


def test_forty_requests_at_batch_size_ten(clients):
    flags = (
        "--quantize bitsandbytes-nf4 --num-shard 2 --max-input-tokens 5000 "
        "--max-total-tokens 6000 --max-batch-size 10"
    )
    container = {"HOSTNAME": "tgi-5d9c7b6f4-x2x7k"}
    with Server(*flags.split(), command=[BIN / "text-generation-launcher"], env=container) as tgi:
        assert tgi.host == "0.0.0.0"
        with tgi.paused():
            replies = [clients.submit(tgi.post_completion, f"Story {n}:", 32) for n in range(40)]
            wait_until(lambda: tgi.metrics()["tgi_request_input_length_count"] == 40)
        gauges = set()
        while not all(reply.done() for reply in replies):
            metrics = tgi.metrics()
            gauges.add((metrics["tgi_batch_current_size"], metrics["tgi_queue_size"]))
        assert [reply.result().json()["usage"]["completion_tokens"] for reply in replies] == [
            32
        ] * 40
        assert (10, 30) in gauges
        assert max(batch for batch, _ in gauges) == 10
        metrics = tgi.metrics()
        within_limit = metrics['shardline_step_sequences_bucket{le="10"}']
        assert within_limit == metrics["shardline_step_sequences_count"]
        assert within_limit > metrics['shardline_step_sequences_bucket{le="8"}']
        assert IDLE.items() <= metrics.items()
        for limit in ("--max-batch-size 10", "--max-input-tokens 5000", "--max-total-tokens 6000"):
            assert f"{limit} " in tgi.wait_for_log("Limits: .*").group()


@pytest.mark.parametrize("stream", [False, True])
def test_with_a_queue_of_twenty_exactly_ten_are_refused(queue_of_20, clients, stream):
    server = queue_of_20
    assert server.host == "127.0.0.1"
    with server.paused():
        sent = [clients.submit(server.post_completion, "Hi", 4, stream=stream) for _ in range(40)]
        wait_until(lambda: sum(reply.done() for reply in sent) >= 10)
        server.wait_for_metrics(tgi_batch_current_size=10, tgi_queue_size=20)
        assert server.client.get("/health").status_code == 200  # busy is not dead
    replies = [reply.result() for reply in sent]
    assert Counter(reply.status_code for reply in replies) == {200: 30, 429: 10}
    for reply in replies:
        if reply.status_code == 429:
            assert int(reply.headers["retry-after"]) >= 1
            assert "--max-queued-requests is 20" in reply.json()["error"]["message"]


@pytest.mark.parametrize("fields", [{"stream": True}, {"stream": False}, {"n": 2}])
def test_a_disconnect_frees_its_place_whether_running_or_queued(queue_of_20, fields):
    server, count = queue_of_20, 20 // fields.get("n", 1)
    before = server.metrics()
    body = json.dumps(completion("Hi", 4000, **fields))
    request = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    with ExitStack() as connections:
        for _ in range(count):
            connection = socket.create_connection(("127.0.0.1", server.client.base_url.port))
            connections.enter_context(connection).sendall((request + body).encode())
        server.wait_for_metrics(tgi_batch_current_size=10, tgi_queue_size=10)
    server.wait_for_metrics(**IDLE)
    after = server.metrics()
    assert growth(before, after, 'tgi_request_failure{err="dropped"}') == count
    assert growth(before, after, "tgi_request_success") == 0


def test_both_concat_reasons(tiny, clients):
    def concats():
        metrics = server.metrics()
        reasons = ("backpressure", "wait_exceeded")
        return [metrics[f'tgi_batch_concat{{reason="{reason}"}}'] for reason in reasons]

    policy = ("--waiting-served-ratio", 2, "--max-waiting-tokens", 50)
    with Server("--model-id", tiny, *policy) as server:
        # Beside one running sequence, two newcomers meet the ratio, and one has to wait.
        for newcomers, expected in ((2, [1, 0]), (1, [1, 1])):
            with server.paused():
                replies = [clients.submit(server.post_completion, "first", 200)]
                server.wait_for_metrics(tgi_batch_current_size=1)
                replies += [
                    clients.submit(server.post_completion, "a", 2) for _ in range(newcomers)
                ]
                server.wait_for_metrics(tgi_queue_size=newcomers)
            assert all(reply.result().status_code == 200 for reply in replies)
            assert concats() == expected
