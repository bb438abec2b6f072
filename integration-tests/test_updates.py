"""Pauses, and changes of weights under load."""

import os
import shutil
import signal
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from servers import Server, text_of, wait_until

from tests.checkpoints import edit_config, oracle, oracle_logits

PROMPT, NEW = list(range(10, 50)), 24
FLAGS = ("--dtype", "float32", "--admin-key", "admin", "--max-batch-size", 4, "--threads", 1)


def changed(source, folder, change):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: change(x) for name, x in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    return folder


@pytest.fixture(scope="module")
def versions(tiny, tmp_path_factory):
    """Two folders, each with the greedy tokens that transformers gives."""
    other = changed(tiny, tmp_path_factory.mktemp("v") / "other", lambda x: x.flip(0))
    found = {}
    for folder in (tiny, other):
        model, ids = oracle(folder), list(PROMPT)
        for _ in range(NEW):
            ids.append(int(oracle_logits(model, ids)[-1].argmax()))
        found[folder] = ids[len(PROMPT) :]
    assert found[tiny] != found[other]
    return found


@pytest.fixture(scope="module")
def server(tiny):
    with Server("--model-id", tiny, *FLAGS) as server:
        yield server


def admin(server, path, **body):
    return server.client.post(path, json=body, headers={"authorization": "Bearer admin"})


def update(server, folder, **fields):
    return admin(server, "/update_weights_from_disk", model_path=str(folder), **fields)


def ask(server, **fields):
    """The weights that the reply names, and its tokens."""
    reply = server.post_completion(PROMPT, NEW, n=2, return_token_ids=True, **fields)
    assert reply.status_code == 200, reply.text
    weights, (first, second) = reply.headers["x-weights-fingerprint"], reply.json()["choices"]
    assert reply.json()["system_fingerprint"].endswith(weights[:12])
    assert first["token_ids"] == second["token_ids"]
    return weights, tuple(first["token_ids"])


def swap_under_load(server, clients, versions, ways):
    running, answers, expected = [True], Counter(), {}

    def client():
        while running:
            answers[ask(server)] += 1
            assert server.client.get("/health").status_code == 200

    loops = [clients.submit(client) for _ in range(4)]
    try:
        for number, beside in enumerate(ways):
            folder = list(versions)[(number + 1) % 2]
            reply = update(server, folder, load_beside=beside).json()
            assert reply["success"], reply
            weights = reply["weights_fingerprint"]
            expected[weights] = tuple(versions[folder])
            assert ask(server) == (weights, expected[weights])
            assert server.client.get("/info").json()["weights_fingerprint"] == weights
    finally:
        running.clear()
    for each in loops:
        each.result()
    print(f"{len(ways)} swaps, {answers.total()} requests")
    assert answers.keys() == expected.items()
    metrics = server.metrics()
    assert metrics["shardline_restarts_total"] == 0
    assert (
        metrics['shardline_step_sequences_bucket{le="4"}']
        == metrics["shardline_step_sequences_count"]
    )


def test_beside_the_old_weights_and_with_the_queue_held(server, clients, versions):
    swap_under_load(server, clients, versions, [None, False])
    assert "beside the old" in server.log and "while the queue waits" in server.log
    assert server.metrics()['shardline_request_stage_seconds_sum{stage="queue_paused"}'] > 0
    assert len(server.survivors()) == 2


@pytest.mark.parametrize("swaps", [2, pytest.param(20, marks=pytest.mark.long)])
def test_replica_by_replica(tiny, clients, versions, swaps):
    with Server("--model-id", tiny, *FLAGS, "--num-replicas", 2) as server:
        swap_under_load(server, clients, versions, [number % 3 == 2 for number in range(swaps)])
        assert "replica by replica" in server.log and "while the queue waits" not in server.log
        assert len(server.survivors()) == 3


def test_a_bad_checkpoint_leaves_the_old_one_serving(server, clients, tiny, tmp_path):
    before = ask(server)
    diverged = changed(tiny, tmp_path / "diverged", lambda x: x * torch.nan)
    wider, cut = (shutil.copytree(tiny, tmp_path / name) for name in ("wider", "cut"))
    edit_config(wider, intermediate_size=640)
    os.truncate(cut / "model.safetensors", 100_000)
    for folder, cause in (
        (tmp_path / "none", "not a folder"),
        (wider, "architecture"),
        (cut, "cut/model"),
    ):
        reply = update(server, folder)
        assert (reply.status_code, cause in reply.json()["message"]) == (400, True), reply.text
    updating = clients.submit(update, server, diverged, load_beside=False)
    server.wait_for_log("diverged.* while the queue waits")
    assert ask(server) == before
    assert "failed a trivial request" in updating.result().json()["message"]
    assert len(server.survivors()) == 2


def test_what_comes_during_a_pause_gets_the_new_weights_and_keeps_them(
    server, clients, versions, tmp_path
):
    source = list(versions)[1]
    folder = shutil.copytree(source, tmp_path / "step-7")
    assert admin(server, "/pause").status_code == 200
    waiting = clients.submit(ask, server)
    server.wait_for_metrics(**{'shardline_waiting_sequences{reason="queue_paused"}': 2})
    weights = update(server, folder, weight_version="step-7").json()["weights_fingerprint"]
    assert not waiting.done()
    admin(server, "/resume")
    assert waiting.result() == (weights, tuple(versions[source]))
    shutil.rmtree(folder)
    os.kill(server.pid("shard-0"), signal.SIGKILL)
    assert ask(server) == waiting.result()
    assert server.post_completion([5], 1).headers["x-weight-version"] == "step-7"


def test_the_modes_of_a_pause(server, clients, tiny):
    expected = server.stream_text(PROMPT, 100)
    with server.paused(), server.open_stream(PROMPT, 100) as events:
        pausing = clients.submit(admin, server, "/pause?mode=keep&clear_cache=false")
        wait_until(lambda: "paused" in server.client.get("/debug/status").text)
        server.resume("shard-0")
        assert pausing.result().status_code == 200
        stages = [each.get("stage") for each in server.client.get("/debug/requests").json()]
        assert "paused" in stages
        assert "mid-reply" in update(server, tiny).json()["message"]
        admin(server, "/resume")
        assert text_of(events) == expected
    with server.paused(), server.open_stream(PROMPT, 100) as events:
        pausing = clients.submit(admin, server, "/pause?mode=abort")
        assert "an operator paused it" in list(events)[-1]["error"]["message"]
    assert pausing.result().status_code == admin(server, "/resume").status_code == 200
    assert admin(server, "/pause?mode=nap").status_code == 400


def test_resetting_the_prefix_cache(server):
    def cached():
        return int(server.post_completion([9] * 40, 1).headers["x-cached-tokens"])

    assert [cached(), cached()] == [0, 32]
    assert admin(server, "/reset_prefix_cache").json() == {"success": True}
    assert [cached(), cached()] == [0, 32]
