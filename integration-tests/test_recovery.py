"""A rank is killed or stopped under load, and the clients see only a pause."""

import os
from contextlib import ExitStack
from itertools import product
from signal import SIGKILL, SIGSTOP

import pytest
from servers import Server, text_of, wait_until

STREAMS, PLACES = 26, 20
RESTRICTED = {
    "allowed_token_ids": [70, 71, 72],  # d, e and f
    "bad_words": ["de", "eee", "fdf"],
    "repeat_penalty": 1.5,
    "repeat_last_n": 2,
}
IN_EVERY_RUN = {(0, SIGKILL, "prefill"), (1, SIGKILL, "idle"), (0, SIGSTOP, "decode")}
IN_EVERY_RUN |= {(1, SIGKILL, "decode")}
CASES = [
    pytest.param(
        *case,
        marks=() if case in IN_EVERY_RUN else pytest.mark.long,
        id=f"rank{case[0]}-{case[1].name}-{case[2]}",
    )
    for case in product((0, 1), (SIGKILL, SIGSTOP), ("prefill", "decode", "idle"))
]


def open_streams(server, stack, salt):
    """Half are greedy and half are seeded. Returns once all have been accepted."""
    samplings = [
        {"temperature": n % 2, "seed": n} | (RESTRICTED if n % 5 == 0 else {})
        for n in range(STREAMS)
    ]
    streams = (
        server.open_stream([n + 3] * 150, 250, cache_salt=salt, **sampling)
        for n, sampling in enumerate(samplings)
    )
    return [stack.enter_context(stream) for stream in streams]


@pytest.fixture(scope="module")
def server(tiny):
    limits = ("--max-batch-size", PLACES, "--max-batch-prefill-tokens", 4)
    recovery = ("--step-timeout", 4, "--max-restarts", 100)
    with Server("--model-id", tiny, "--num-shard", 2, *limits, *recovery) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    with ExitStack() as stack:
        texts = [text_of(events) for events in open_streams(server, stack, "undisturbed")]
    assert len(set(texts)) > STREAMS // 2
    for text in texts[::5]:
        assert set(text) <= set("def") and not any(word in text for word in RESTRICTED["bad_words"])
    return texts


@pytest.mark.parametrize(("rank", "signal", "phase"), CASES)
def test_every_client_gets_the_text_of_an_undisturbed_run(server, undisturbed, rank, signal, phase):
    before, log_start, victim = server.metrics(), len(server.log), server.pid(f"shard-{rank}")

    def growth(series):
        return server.metrics()[series] - before[series]

    with ExitStack() as stack:
        if phase == "idle":
            os.kill(victim, signal)
            wait_until(lambda: server.client.get("/health").status_code == 503)
            assert "restarting" in server.client.get("/health").text
            assert server.client.get("/live").status_code == 200
            streams = open_streams(server, stack, f"{rank} {signal} {phase}")
        else:
            # Decoding comes at once with the prompts cached, and after 750 steps without.
            salt = "undisturbed" if phase == "decode" else f"{rank} {signal}"
            if phase == "decode":
                list(map(text_of, open_streams(server, stack, salt)))
                before = server.metrics()
            with server.paused():
                streams = open_streams(server, stack, salt)
            wait_until(lambda: growth(f'tgi_batch_inference_success{{method="{phase}"}}') > 5)
            os.kill(victim, signal)
            wait_until(lambda: growth("shardline_restarts_total"))
            lost = growth(f'tgi_batch_inference_failure{{method="{phase}"}}')
            assert lost == 1 or (lost, phase) == (2, "decode")  # which overlaps its steps
            server.wait_for_metrics(tgi_batch_current_size=PLACES, tgi_queue_size=STREAMS - PLACES)
        assert [text_of(events) for events in streams] == undisturbed
    assert growth("shardline_restarts_total") == 1
    cause = "was killed by SIGKILL" if signal == SIGKILL else "has not answered"
    assert f"rank {rank} {cause}" in server.log[log_start:]
    assert victim not in server.survivors()


def test_the_requests_of_a_lost_replica_move_to_the_other(tiny, undisturbed):
    flags = ("--num-shard", 2, "--num-replicas", 2, "--max-batch-size", PLACES // 2)
    with Server("--model-id", tiny, *flags) as server, ExitStack() as stack:
        with server.paused("shard-1-0"):
            with server.paused("shard-0-0"):
                streams = open_streams(server, stack, "replicas")
            victim = server.pid("shard-1-1")
            wait_until(lambda: server.metrics()['shardline_replica_batch_size{replica="1"}'] == 10)
        os.kill(victim, SIGKILL)
        wait_until(lambda: server.pid("shard-1-1") != victim)
        with server.paused("shard-1-1"):  # so that only the other replica can finish them
            assert server.client.get("/health").status_code == 200
            assert [text_of(events) for events in streams] == undisturbed
        server.wait_for_metrics(**{'shardline_replica_up{replica="1"}': 1})
