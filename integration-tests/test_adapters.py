"""LoRA adapters on a real server, against peft."""

import json
import os
import shutil
import signal

import pytest
import torch
from servers import Server, text_of

from tests.adapters import KINDS, adapted_oracle, train_adapter
from tests.checkpoints import oracle, oracle_logits

PROMPT = list(range(10, 50))
MODELS = ["base", *KINDS]
ADMIN = {"authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {name: train_adapter(root / name, tiny, **options) for name, options in KINDS.items()}


@pytest.fixture(scope="module")
def server(tiny, folders):
    listed = ",".join(f"{name}={folder}" for name, folder in folders.items())
    flags = "--served-model-name base --num-shard 2 --dtype float32 --max-loras 2 --admin-key admin"
    with Server("--model-id", tiny, "--lora-adapters", listed, *flags.split()) as server:
        yield server


def answer(server, model, **fields):
    fields = {"logprobs": 0, "return_token_ids": True} | fields
    reply = server.post_completion(PROMPT, 20, model=model, **fields).json()
    assert reply["model"] == model
    return reply["choices"][0]


def load(server, name, folder, **fields):
    body = {"lora_name": name, "lora_path": str(folder), **fields}
    return server.client.post("/v1/load_lora_adapter", json=body, headers=ADMIN)


def test_each_gives_pefts_logprobs_whatever_is_in_the_prefix_cache(server, tiny, folders):
    for name in MODELS * 2:
        model = adapted_oracle(oracle(tiny), folders[name]) if name in folders else oracle(tiny)
        choice = answer(server, name)
        ids = choice["token_ids"]
        expected = oracle_logits(model, PROMPT + ids)[len(PROMPT) - 1 : -1].log_softmax(-1)
        found = torch.tensor(choice["logprobs"]["token_logprobs"])
        torch.testing.assert_close(found, expected[range(len(ids)), ids], rtol=0, atol=2e-4)
    assert server.metrics()["shardline_cached_tokens_total"] == 32 * len(MODELS)


def test_more_adapters_than_slots_wait_and_a_dead_shard_changes_no_bit(server, clients):
    alone = [answer(server, name) for name in MODELS]
    assert len({tuple(choice["token_ids"]) for choice in alone}) == len(MODELS)
    for kills in (False, True):
        with server.paused():
            first = [clients.submit(answer, server, name) for name in MODELS[1:2]]
            server.wait_for_metrics(tgi_batch_current_size=1)
            rest = [clients.submit(answer, server, name) for name in MODELS * 2]
            server.wait_for_metrics(shardline_concurrent_sequences=9)
            if kills:
                os.kill(server.pid("shard-1"), signal.SIGKILL)
        assert [reply.result() for reply in first + rest] == alone[1:2] + alone * 2
    assert server.metrics()['shardline_request_stage_seconds_sum{stage="queue_adapter"}'] > 0


def test_names_in_every_dialect(server):
    post = server.client.post
    cards = server.client.get("/v1/models").json()["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [
        ("base", None),
        *((name, "base") for name in KINDS),
    ]
    assert server.client.get("/v1/models/patterned").json()["id"] == "patterned"
    expected = server.post_completion("Hi", 8, model="patterned").json()["choices"][0]["text"]
    assert expected != server.post_completion("Hi", 8, model="tgi").json()["choices"][0]["text"]
    parameters = {"max_new_tokens": 8, "adapter_id": "patterned"}
    assert post("/generate", json={"inputs": "Hi", "parameters": parameters}).json() == {
        "generated_text": expected
    }
    kserve = post("/v2/models/base/generate", json={"text_input": "Hi", "parameters": parameters})
    assert kserve.json()["text_output"] == expected
    chat = {
        "messages": [{"role": "user", "content": "Hi"}],
        "input": "Hi",
        "max_tokens": 2,
        "max_output_tokens": 2,
    }
    for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses"):
        assert post(path, json=chat | {"model": "patterned"}).json()["model"] == "patterned"
        assert post(path, json=chat | {"model": "paterned"}).status_code == 404
    assert (
        post("/generate", json={"inputs": "Hi", "parameters": {"adapter_id": "x"}}).status_code
        == 404
    )


def test_loading_replacing_and_unloading(server, folders, tmp_path):
    copy = shutil.copytree(folders["everything"], tmp_path / "copy")
    assert server.client.post("/v1/load_lora_adapter", json={}).status_code == 401
    assert load(server, "new", copy).status_code == 200
    shutil.rmtree(copy)
    assert answer(server, "new") == answer(server, "everything")
    assert "load_inplace" in load(server, "new", folders["patterned"]).text
    assert "name of a model" in load(server, "base", folders["patterned"]).text
    expected = server.stream_text(PROMPT, 30, model="everything")
    with server.paused(), server.open_stream(PROMPT, 30, model="new") as events:
        assert load(server, "new", folders["patterned"], load_inplace=True).status_code == 200
        server.resume("shard-0")
        assert text_of(events) == expected
    assert answer(server, "new") == answer(server, "patterned")
    for status in (200, 404):
        reply = server.client.post(
            "/v1/unload_lora_adapter", json={"lora_name": "new"}, headers=ADMIN
        )
        assert reply.status_code == status
    assert server.post_completion(PROMPT, 1, model="new").status_code == 404


def test_hundreds_may_be_registered(server, folders):
    names = [f"copy-{number}" for number in range(200)]
    assert {load(server, name, folders["one-layer"]).status_code for name in names} == {200}
    assert answer(server, names[-1]) == answer(server, "one-layer")
    for name in names:
        server.client.post("/v1/unload_lora_adapter", json={"lora_name": name}, headers=ADMIN)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "DoRA is not supported"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"r": 32}, "--max-lora-rank is 21"),
        ({"target_modules": ["embed_tokens"]}, "only LoRA on linear layers"),
    ],
)
def test_what_cannot_be_served_is_named(server, tiny, tmp_path, options, cause):
    train_adapter(tmp_path, tiny, steps=1, **{"target_modules": ["q_proj"]} | options)
    reply = load(server, "odd", tmp_path)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), reply.text


def test_a_damaged_or_resaved_adapter(server, folders, tmp_path):
    copy = shutil.copytree(folders["one-layer"], tmp_path / "copy")
    config, weights = copy / "adapter_config.json", copy / "adapter_model.safetensors"
    text = json.dumps(json.loads(config.read_text()), indent=2).replace("\n", "\r\n")
    config.write_bytes(text.encode("utf-8-sig"))
    assert load(server, "resaved", copy).status_code == 200
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "cut short" in load(server, "resaved", copy, load_inplace=True).text
    assert answer(server, "resaved") == answer(server, "one-layer")
