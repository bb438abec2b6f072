"""TRL's own clients, and the example that trains through the server."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate import PartialState
from servers import SMOL, Server

from tests.adapters import KINDS, train_adapter

PROMPTS = [list(range(10, 45)), [7, 8, 9]]


@pytest.fixture(scope="module")
def url(tiny):
    flags = "--enable-lora --admin-key admin --api-key user --num-shard 2 --speculate 2"
    with Server("--model-id", tiny, *flags.split()) as server:
        yield server.url.replace("//", "//trl:admin@")  # TRL sets no header


@pytest.fixture
def client(url, monkeypatch):
    from trl.generation import vllm_client

    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)  # only NCCL needs it
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return vllm_client.VLLMClient(url)


def test_scoring_gives_exactly_the_logprobs_that_were_sampled(client, tiny, tmp_path):
    client.load_lora_adapter("policy", str(train_adapter(tmp_path, tiny, **KINDS["everything"])))
    for client.model in (client.model, "policy"):  # noqa: B020
        sampled = client.generate(PROMPTS, n=3, max_tokens=30, temperature=0.8, top_p=0.9)
        assert sampled["prompt_ids"] == PROMPTS
        prompts = [prompt for prompt in PROMPTS for _ in range(3)]
        whole = [p + ids for p, ids in zip(prompts, sampled["completion_ids"], strict=True)]
        scored = client.get_sequence_logprobs(whole, list(map(len, prompts)), top_logprobs=2)
        assert scored["actual_logprobs"] == sampled["logprobs"]
    client.unload_lora_adapter("policy")
    client.reset_prefix_cache()


def test_a_chat_and_what_a_trainer_asks_of_the_server(client, url):
    from trl.generation.async_vllm_client import AsyncVLLMClient

    reply = client.chat([[{"role": "user", "content": "Hi"}]], n=2, max_tokens=5)
    assert [len(each) for each in reply["logprobs"]] == list(map(len, reply["completion_ids"]))
    assert client.get_world_size() == 2
    assert client.get_server_info()["lora_config"] == {"max_lora_rank": 16, "max_loras": 8}
    PartialState()  # for its logger
    other = AsyncVLLMClient(url)
    assert (other.get_dtype(), other.get_max_model_len()) == ("torch.float16", 512)
    other.pause()
    other.resume()
    assert client.generate(PROMPTS, max_tokens=1)["prompt_ids"] == PROMPTS


@pytest.mark.long
def test_the_example_improves_its_reward():
    script = Path(__file__).parents[1] / "examples/rl/train.py"
    with Server("--model-id", SMOL, "--enable-lora", "--admin-key", "secret") as server:
        command = [sys.executable, script, server.url, "secret"]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    print(output)
    rewards = list(map(float, re.findall(r"reward ([\d.]+)", output)))
    assert sum(rewards[-3:]) / 3 > sum(rewards[:3]) / 3 + 0.3
