"""Native families on a real server: load, preemption and a shard's death change no answer.

Every run tests one hybrid. `make chaos` tests them all.
"""

import os
import random
import signal
from itertools import pairwise

import pytest
from servers import Server, wait_until

from tests.checkpoints import NATIVE_FAMILIES, VOCAB_SIZE, make_checkpoint, oracle, oracle_logits
from tests.draft_heads import with_head
from tests.router.chat.models import PUBLISHED

HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h", "granitemoehybrid"]
ALL_WINDOWS = ["mistral", "mixtral", "phi3"]  # nothing would be preempted: see test_windows.py
FAMILIES = [
    pytest.param(family, marks=() if family == HYBRIDS[0] else pytest.mark.long)
    for family in dict.fromkeys([*HYBRIDS, *NATIVE_FAMILIES])
    if family not in ALL_WINDOWS
]
HEAD = " with its head"
WITH_HEADS = [
    pytest.param(family + HEAD, marks=pytest.mark.long)
    for family in ("glm4_moe", "deepseek_v3", "qwen3_5_text")
]
STATES = 12
FLAGS = (
    "--dtype float32 --num-shard 2 --threads 1 --speculate 3 --max-batch-total-tokens 448 "
    f"--max-batch-prefill-tokens 37 --max-recurrent-states {STATES} --waiting-served-ratio 0"
)
QWEN_TEMPLATE = PUBLISHED / "Qwen3.5.jinja"
LETTERS = {"d": 70, "e": 71, "f": 72}  # among so few, drafts are both accepted and rejected
NEW = 90

every_family = pytest.mark.parametrize("server", FAMILIES + WITH_HEADS, indirect=True)
every_hybrid = pytest.mark.parametrize("server", FAMILIES[: len(HYBRIDS)], indirect=True)


def text(length, seed):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


PROMPTS = [text(40 + 11 * n, seed=n) for n in range(5)]


def ask(server, prompt, salt, new=NEW, **fields):
    sampling = {"temperature": 1, "seed": len(prompt), "allowed_token_ids": [*LETTERS.values()]}
    reply = server.post_completion(prompt, new, logprobs=2, cache_salt=salt, **sampling | fields)
    assert reply.status_code == 200, reply.text
    return reply


def answer(*arguments, **fields):
    return ask(*arguments, **fields).json()["choices"][0]


def ids_of(choice):
    # A random prompt may end inside a character, which the reply then fails to complete.
    return [LETTERS[letter] for letter in choice["text"].lstrip("\ufffd")]


def cached_tokens(reply):
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def start_together(server, clients, salt):
    accepted = server.metrics()["tgi_request_input_length_count"] + len(PROMPTS)
    with server.paused():
        replies = [clients.submit(answer, server, prompt, salt) for prompt in PROMPTS]
        server.wait_for_metrics(tgi_request_input_length_count=accepted)
    return replies


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    """Its `alone` is the answer to each prompt with nothing else running, and nothing cached."""
    folder, flags = tmp_path_factory.mktemp("family"), FLAGS.split()
    if request.param.endswith(HEAD):
        # So deep that guessing pays by a wide margin, however noisy warm-up's timings are.
        with_head(folder, request.param.removesuffix(HEAD), depth=24)
        flags.append("--draft-head")
    else:
        make_checkpoint(folder, request.param)
    if QWEN_TEMPLATE.exists():
        (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE.read_text())
    with Server("--model-id", folder, *flags) as server:
        server.folder = folder
        server.alone = [answer(server, prompt, "alone") for prompt in PROMPTS]
        yield server


@every_family
def test_with_drafts_accepted_and_rejected_it_scores_as_transformers_does(server):
    assert server.client.get("/info").json()["model_impl"] == "native"
    model = oracle(server.folder)
    for prompt, choice in zip(PROMPTS, server.alone, strict=True):
        ids = ids_of(choice)
        logprobs = oracle_logits(model, prompt + ids)[len(prompt) - 1 : -1].log_softmax(-1)
        expected = logprobs[range(NEW), ids].tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)
    metrics = server.metrics()
    assert metrics["shardline_draft_tokens_total"] > metrics["shardline_accepted_drafts_total"] > 0


@every_family
def test_load_and_preemption_change_no_bit(server, clients):
    before = server.metrics()["shardline_preemptions_total"]
    assert [reply.result() for reply in start_together(server, clients, "load")] == server.alone
    assert server.metrics()["shardline_preemptions_total"] > before


@every_family
def test_nor_does_a_shards_death(server, clients):
    before, steps = server.metrics(), 'tgi_batch_inference_success{method="decode"}'
    replies = start_together(server, clients, "death")
    wait_until(lambda: server.metrics()[steps] > before[steps] + 5)
    os.kill(server.pid("shard-1"), signal.SIGKILL)
    assert [reply.result() for reply in replies] == server.alone
    after, replayed = server.metrics(), 'shardline_request_stage_seconds_sum{stage="restart"}'
    assert after["shardline_restarts_total"] == before["shardline_restarts_total"] + 1
    assert after[replayed] > before[replayed]


@every_hybrid
def test_the_next_turn_starts_where_the_reply_ended_and_has_the_same_bits(server):
    first = answer(server, PROMPTS[0], "turns")
    prompt = PROMPTS[0] + ids_of(first) + text(9, seed=9)
    second, afresh = ask(server, prompt, "turns", new=20), ask(server, prompt, "afresh", new=20)
    assert (cached_tokens(second), cached_tokens(afresh)) == (128, 0)
    assert second.json()["choices"] == afresh.json()["choices"]


@every_hybrid
@pytest.mark.skipif(not QWEN_TEMPLATE.exists(), reason="the published templates are not here")
def test_a_chat_whose_template_drops_the_thinking_computes_no_earlier_turn_again(server):
    messages, usages = [{"role": "system", "content": "Answer in a word, and be kind."}], []
    for question in ("Name a colour.", "And another?", "Which is warmer?", "Why?"):
        messages.append({"role": "user", "content": question})
        body = {"messages": messages, "max_tokens": 20, "ignore_eos": True, "temperature": 0}
        usages.append(server.client.post("/v1/chat/completions", json=body).json()["usage"])
        messages.append({"role": "assistant", "content": "Red.", "reasoning_content": "Hm."})
    for earlier, usage in pairwise(usages):
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        assert 0 < earlier["prompt_tokens"] - 32 < cached < earlier["prompt_tokens"]


@every_hybrid
def test_prompts_share_a_long_opening(server):
    prompts = [text(100, seed=20) + text(40, seed) for seed in range(3)]
    replies = [ask(server, prompt, "opening", new=8) for prompt in prompts]
    assert [cached_tokens(reply) for reply in replies] == [0, 0, 96]
    assert replies[2].json()["choices"][0] == answer(server, prompts[2], "unshared", new=8)


@every_hybrid
def test_candidates_share_their_prompt_and_each_is_as_it_would_be_alone(server):
    before = server.metrics()["shardline_cached_tokens_total"]
    choices = ask(server, PROMPTS[4], "candidates", new=12, n=3, temperature=0).json()["choices"]
    assert server.metrics()["shardline_cached_tokens_total"] == before + 2 * 64
    alone = answer(server, PROMPTS[4], "one candidate", new=12, temperature=0)
    assert [choice | {"index": 0} for choice in choices] == [alone] * 3


@every_hybrid
def test_no_more_run_than_there_are_states(server, clients):
    assert server.client.get("/info").json()["max_recurrent_states"] == STATES
    with server.paused():
        reply = clients.submit(ask, server, [5, 6, 7], "many", new=8, n=STATES + 3)
        server.wait_for_metrics(
            tgi_batch_current_size=STATES,
            shardline_recurrent_states_used=STATES,
            shardline_recurrent_states=STATES,
            **{'shardline_waiting_sequences{reason="queue_state_memory"}': 3},
        )
    assert "queue_state_memory" in reply.result().headers["server-timing"]
    assert server.metrics()["shardline_recurrent_states_used"] == 0
