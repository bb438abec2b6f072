"""Models with sliding windows, in a cache that could not hold their sequences whole."""

import random
from concurrent.futures import wait

import pytest
import torch
from servers import Server, wait_until

from tests.checkpoints import VOCAB_SIZE, WINDOW, make_checkpoint, oracle, oracle_logits

PROMPTS = [random.Random(n).choices(range(3, VOCAB_SIZE), k=150 + 30 * n) for n in range(4)]
NEW = 120


def scored(server, prompt):
    reply = server.post_completion(prompt, NEW, logprobs=0).json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["logprobs"]["token_logprobs"], cached


def expected_logprobs(model, prompt):
    greedy = {"do_sample": False, "max_new_tokens": NEW, "eos_token_id": None}
    ids = model.generate(torch.tensor([prompt]), **greedy)[0].tolist()
    return oracle_logits(model, ids)[len(prompt) - 1 : -1].log_softmax(-1).amax(-1).tolist()


@pytest.mark.parametrize(
    ("family", "backend", "cache_tokens"),
    [("mistral", "cpu", 384), ("gemma2", "cpu", 1536), ("starcoder2", "reference", 384)],
)
def test_windows_free_their_blocks_and_change_no_answer(
    family, backend, cache_tokens, tmp_path, clients
):
    folder = make_checkpoint(tmp_path, family)
    flags = ["--model-id", folder, "--dtype", "float32", "--backend", backend, "--speculate", 2]
    flags += ["--max-batch-total-tokens", cache_tokens, "--max-batch-prefill-tokens", 50]
    with Server(*flags, "--max-batch-size", 4) as server:
        with server.paused():
            replies = [clients.submit(scored, server, prompt) for prompt in PROMPTS]
            wait_until(lambda: server.metrics()["tgi_request_input_length_count"] == len(PROMPTS))
        most_held = 0
        while not all(reply.done() for reply in replies):
            most_held = max(most_held, server.metrics()["tgi_batch_current_max_tokens"])
            wait(replies, timeout=0.02)
        together = [reply.result()[0] for reply in replies]
        model = oracle(folder)
        for prompt, found in zip(PROMPTS, together, strict=True):
            assert found == pytest.approx(expected_logprobs(model, prompt), abs=1e-4)
        assert server.metrics()["shardline_preemptions_total"] == 0
        if family != "gemma2":  # of whose layers every second one sees all
            assert 0 < most_held <= len(PROMPTS) * (WINDOW + 2 * 16)

        first = server.post_completion(PROMPTS[0], 1).json()
        again, cached = scored(server, PROMPTS[0])
        assert cached == (first["usage"]["prompt_tokens"] - 1) // 16 * 16
        exact = server.client.get("/info").json()["bit_exact"]
        assert again == pytest.approx(together[0], rel=0, abs=0 if exact else 1e-4)
