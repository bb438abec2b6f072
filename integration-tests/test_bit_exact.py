"""On the cpu backend a request's tokens and logprobs are equal, not close, whatever the load."""

import os
import shutil
import signal

import pytest
from servers import Server, wait_until

from tests.checkpoints import make_checkpoint

STEM = "one two three four five six seven eight nine ten, and again: " * 2
REPEATING = {"70": 30, "71": 30}  # so that even a random model has drafts accepted
RESTRICTED = {"allowed_token_ids": [70, 71, 72], "bad_words": ["VW", "WWW", "XVX"]}
SAMPLINGS = (
    {},
    {"temperature": 0.8, "seed": 0},
    {"temperature": 0.6, "seed": 1, "top_p": 0.9, "top_k": 40, "logit_bias": REPEATING},
    {"temperature": 0.3, "seed": 2, "frequency_penalty": 0.2, "repetition_penalty": 1.1},
    {"temperature": 0.7, "seed": 3, "repeat_penalty": 1.1, "repeat_last_n": 5} | RESTRICTED,
)
REQUESTS = [(STEM + "one two three"[: 3 * n + 3], fields) for n, fields in enumerate(SAMPLINGS)]
SPECULATING = "--speculate 4 --threads 1 --max-batch-prefill-tokens 7"
OVERLAPPING = "--steps-in-flight 2 --threads 3 --max-batch-prefill-tokens 33 --prefix-caching false"


def answer(server, request, salt):
    prompt, fields = request
    reply = server.post_completion(prompt, 40, logprobs=2, cache_salt=salt, **fields).json()
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def alone(server):
    return [answer(server, request, salt=str(n))[0] for n, request in enumerate(REQUESTS)]


def together(server, clients):
    accepted = server.metrics()["tgi_request_input_length_count"] + len(REQUESTS)
    with server.paused():
        replies = [clients.submit(answer, server, request, "together") for request in REQUESTS]
        wait_until(lambda: server.metrics()["tgi_request_input_length_count"] == accepted)
    return [reply.result()[0] for reply in replies]


def check_with_a_draft_model_on_two_shards(folder, expected, clients):
    (make_checkpoint(folder) / "tokenizer.json").unlink()  # or its tokens would be refused
    with Server("--draft-model-id", folder, "--num-shard", 2) as server:
        assert alone(server) == expected
        metrics = server.metrics()
        assert metrics["shardline_draft_tokens_total"] > metrics["shardline_accepted_drafts_total"]
        assert metrics["shardline_accepted_drafts_total"] > 0
        shutil.rmtree(folder)
        replies = clients.submit(together, server, clients)
        tokens = "shardline_generated_tokens_total"
        wait_until(lambda: server.metrics()[tokens] > metrics[tokens] + 10)
        os.kill(server.pid("shard-1"), signal.SIGKILL)
        assert replies.result() == expected


@pytest.mark.parametrize(
    "model", ["smol", pytest.param("quantised experts on 2 shards", marks=pytest.mark.long)]
)
def test_load_does_not_change_answers(model, tmp_path, clients):
    flags = ["--max-batch-total-tokens", 160]
    if model != "smol":
        flags = ["--max-batch-total-tokens", 224, "--quantize", "bitsandbytes-nf4"]
        # With a window, blocks are freed and nothing would be preempted.
        checkpoint = make_checkpoint(tmp_path, "mixtral", sliding_window=None)
        flags += ["--model-id", checkpoint, "--num-shard", 2, "--kv-cache-dtype", "fp8_e4m3fn"]

    with Server(*flags[2:]) as server:
        assert server.client.get("/info").json()["bit_exact"]
        expected = alone(server)
        assert len({choices[0]["text"] for choices in expected}) > 2
        assert together(server, clients) == expected
        choices, cached_tokens = answer(server, REQUESTS[1], salt="1")
        assert cached_tokens > 0 and choices == expected[1]

    with Server(*flags, *SPECULATING.split()) as server:
        assert alone(server) == expected
        assert together(server, clients) == expected
        metrics = server.metrics()
        assert metrics["shardline_preemptions_total"] > 0
        assert metrics["shardline_draft_tokens_total"] > metrics["shardline_accepted_drafts_total"]
        assert metrics["shardline_accepted_drafts_total"] > 0

    if model == "smol":
        check_with_a_draft_model_on_two_shards(tmp_path / "draft", expected, clients)

    with Server(*flags, *OVERLAPPING.split()) as server:
        with server.open_stream(STEM, 60) as events:
            next(events)  # and it is cancelled with steps in flight
        stop = expected[1][0]["text"][20:24]
        prompt, fields = REQUESTS[1]
        stopped = server.post_completion(prompt, 40, stop=stop, **fields).json()["choices"][0]
        assert stopped["text"] == expected[1][0]["text"].partition(stop)[0]
        assert together(server, clients) == expected
        metrics = server.metrics()
        assert (
            metrics["shardline_preemptions_total"] > metrics["shardline_cached_tokens_total"] == 0
        )
