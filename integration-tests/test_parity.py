"""In float32, real models give transformers' greedy tokens however they are run."""

from functools import cache
from itertools import product

import pytest
import torch
from servers import SMOL, Server
from transformers import AutoModelForCausalLM, AutoTokenizer

GPT2 = "distilbert/distilgpt2"
NEW_TOKENS = 12
PROMPTS = (
    "The capital of France is",
    "<|endoftext|>def fibonacci(n):",  # the last id of gpt2's odd vocabulary
    "Tensor parallelism splits each matrix across several devices, so that " * 5,
)
# These cover each value of each choice. `make parity` runs all the combinations.
IN_EVERY_RUN = {
    (SMOL, 1, "cpu", "auto"),
    (SMOL, 2, "cpu", "shm"),
    (GPT2, 2, "cpu", "gloo"),
    (GPT2, 3, "reference", "shm"),
}
CASES = [
    pytest.param(*case, marks=() if case in IN_EVERY_RUN else pytest.mark.long)
    for case in product((SMOL, GPT2), (1, 2, 3), ("cpu", "reference"), ("auto", "shm", "gloo"))
    if (case[1] == 1) == (case[3] == "auto")
]


@cache
def by_transformers(model_id):
    """For each prompt the greedy tokens with their logprobs, and the bytes of the whole model."""
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    answers = []
    for prompt in PROMPTS:
        output = model.generate(
            **tokenizer(prompt, return_tensors="pt"),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs, ids = torch.cat(output.logits).log_softmax(-1).max(-1)
        answers.append((ids.tolist(), logprobs.tolist()))
    return answers, 4 * model.num_parameters()


def generate(server, prompt):
    parameters = {"max_new_tokens": NEW_TOKENS, "details": True}
    return server.client.post("/generate", json={"inputs": prompt, "parameters": parameters})


def check(reply, ids, logprobs):
    tokens = reply.json()["details"]["tokens"]
    assert [token["id"] for token in tokens] == ids
    assert [token["logprob"] for token in tokens] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize(("model_id", "shards", "backend", "collectives"), CASES)
def test_greedy_tokens_and_logprobs(model_id, shards, backend, collectives, clients):
    answers, model_bytes = by_transformers(model_id)
    flags = ("--num-shard", shards, "--backend", backend, "--collectives", collectives)
    chunked = ("--max-batch-prefill-tokens", 40)
    container = {"HOSTNAME": "no-such-host"}
    with Server("--model-id", model_id, "--dtype", "float32", *flags, *chunked, env=container) as s:
        replies = list(clients.map(lambda prompt: generate(s, prompt), PROMPTS))
        info = s.client.get("/info").json()
    for reply, answer in zip(replies, answers, strict=True):
        check(reply, *answer)
    assert (info["backend"], info["fallbacks"]) == (backend, [])
    assert shards == 1 or info["collectives"] == collectives
    # Norms and positions are repeated, and 3 KV heads do not halve.
    held = info["weight_bytes_per_shard"]
    assert len(held) == shards and max(held) <= 1.1 * model_bytes / shards
    assert 0.99 * model_bytes <= sum(held) <= 1.03 * model_bytes


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_smollm3_with_its_real_weights():
    """Each side takes 12 GB in float32, so they run in turn."""
    model_id = "HuggingFaceTB/SmolLM3-3B"
    answers, _ = by_transformers(model_id)
    with Server("--model-id", model_id, "--dtype", "float32", "--max-total-tokens", 256) as server:
        assert server.client.get("/info").json()["model_impl"] == "native"
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            check(generate(server, prompt), *answer)
