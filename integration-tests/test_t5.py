"""Encoder-decoders on a real server, with real weights."""

import os
import signal

import pytest
import torch
from servers import Server, text_of, wait_until
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

FLAN = "google/flan-t5-small"
FLAGS = "--dtype float32 --max-batch-total-tokens 320 --max-batch-prefill-tokens 170 --speculate 2"
SETUPS = [
    (FLAN, 2, "cpu"),
    *(
        pytest.param(each, marks=pytest.mark.long)
        for each in [(FLAN, 1, "cpu"), ("google-t5/t5-small", 3, "cpu"), (FLAN, 2, "reference")]
    ),
]
PROMPTS = [
    "translate English to German: The house is wonderful, and the garden is larger than mine.",
    "summarize:" + " The river rose in the night, and the town moved uphill to wait for it." * 8,
    "Why is the sky blue?",
    "a",
]
NEW = 70

pytestmark = pytest.mark.parametrize("server", SETUPS, indirect=True, ids=str)


def ask(server, prompt, **fields):
    reply = server.post_completion(prompt, NEW, logprobs=1, return_token_ids=True, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


@pytest.fixture(scope="module")
def server(request):
    model_id, shards, backend = request.param
    flags = "--model-id", model_id, "--num-shard", shards, "--backend", backend, *FLAGS.split()
    with Server(*flags, "--waiting-served-ratio", 0) as server:
        server.model = AutoModelForSeq2SeqLM.from_pretrained(model_id, dtype=torch.float32)
        server.tokenizer = AutoTokenizer.from_pretrained(model_id)
        server.alone = [ask(server, prompt) for prompt in PROMPTS]
        yield server


def test_logprobs_are_transformers(server):
    for prompt, choice in zip(PROMPTS, server.alone, strict=True):
        inputs, labels = server.tokenizer(prompt, return_tensors="pt"), choice["token_ids"]
        logits = server.model(**inputs, labels=torch.tensor([labels])).logits[0]
        logprobs, ids = logits.log_softmax(-1).max(-1)
        assert labels == ids.tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(logprobs.tolist(), abs=1e-3)


def test_text_is_that_of_generate_with_a_penalty_on_the_reply_alone(server):
    inputs, options = server.tokenizer(PROMPTS[1], return_tensors="pt"), {"repetition_penalty": 1.5}
    ids = server.model.generate(**inputs, **options, max_new_tokens=40)[0]
    body = {"inputs": PROMPTS[1], "parameters": {"max_new_tokens": 40, **options}}
    text = server.tokenizer.decode(
        ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    assert server.client.post("/", json=body).json() == [{"generated_text": text}]
    with server.open_stream(PROMPTS[0], NEW) as events:
        assert text_of(events) == server.alone[0]["text"]


def test_load_preemption_and_a_shards_death_change_no_answer(server, clients):
    before, steps = server.metrics(), 'tgi_batch_inference_success{method="decode"}'
    accepted = before["tgi_request_input_length_count"] + len(PROMPTS)
    with server.paused():
        replies = [clients.submit(ask, server, prompt) for prompt in PROMPTS]
        server.wait_for_metrics(tgi_request_input_length_count=accepted)
    wait_until(lambda: server.metrics()[steps] > before[steps] + 3)
    os.kill(server.pid("shard-0"), signal.SIGKILL)
    found = [reply.result() for reply in replies]
    assert [each["text"] for each in found] == [each["text"] for each in server.alone]
    assert found == server.alone or not server.client.get("/info").json()["bit_exact"]
    for name in ("shardline_restarts_total", "shardline_preemptions_total"):
        assert server.metrics()[name] > before[name]


def test_what_an_encoder_cannot_do_is_refused(server):
    assert "has no logprobs" in server.post_completion("a", 1, echo=True, logprobs=1).text
    reply = server.post_completion("a", 4, guided_choice=["yes", "no"])
    assert reply.status_code == 400, reply.text
    assert "--max-batch-prefill-tokens is 170" in server.post_completion("a " * 100, 1).text
