import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf

from shardline_shards.hardware.cpu import Cpu
from shardline_shards.sampling.draws import _splitmix
from shardline_shards.worker.results import NOT_FINITE, NOTHING_ALLOWED
from tests.shards.worker.harness import (
    LateDevice,
    Steps,
    TableModel,
    by_row,
    random_table,
    runner_for,
)

VOCAB = 1003
TABLE = random_table(VOCAB, VOCAB)
PROMPT, OUTPUT = [5, 9, 9, 700, 1002], [9, 41, 41, 41, 0]


@pytest.fixture(params=[Cpu, LateDevice])
def hardware(request):
    return request.param()


def distribution(hardware, last=0, allowed=None, table=TABLE, **fields):
    """The processed logprobs of every token, after PROMPT and OUTPUT with `last` at its end."""
    fields = {"logprobs": "processed", "top_n": VOCAB, **fields}
    tokens = [*PROMPT, *OUTPUT[:-1], last]
    steps = Steps().prompt(0, tokens, allowed=allowed, prompt_length=len(PROMPT), **fields)
    [([id], [logprob], details)] = by_row(steps.run(runner_for(TableModel(table), hardware)))
    [top] = details.top
    assert list(top.logprobs) == sorted(top.logprobs, reverse=True)
    logprobs = torch.full([table.shape[1]], -math.inf)
    logprobs[list(top.ids)] = torch.tensor(list(top.logprobs))
    assert logprob == logprobs[id] > -math.inf
    return logprobs


BANNED = ((7,), (2, 8), (41, 3, 8), (41, 41, 1, 600), (9, 41, 41, 41, 4, 11), (40, 0, 12))
WARPED = {"temperature": 1.0}
PROCESSORS = {
    "none": ({}, []),
    "bias": (
        {"logit_bias": {3: 9.5, 1002: -100}},
        [hf.SequenceBiasLogitsProcessor({(3,): 9.5, (1002,): -100.0})],
    ),
    "repetition": ({"repetition_penalty": 1.7}, [hf.RepetitionPenaltyLogitsProcessor(1.7)]),
    "watermark": (
        {"watermark_gamma": 0.3, "watermark_delta": 2.5, "repetition_penalty": 1.7},
        [
            hf.WatermarkLogitsProcessor(VOCAB, "cpu", greenlist_ratio=0.3, bias=2.5),
            hf.RepetitionPenaltyLogitsProcessor(1.7),
        ],
    ),
    "reward": ({"repetition_penalty": 0.5}, [hf.RepetitionPenaltyLogitsProcessor(0.5)]),
    "too short to end": (
        {"min_new_tokens": 6, "end_ids": [2, 77]},
        [hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 6, [2, 77])],
    ),
    "long enough to end": (
        {"min_new_tokens": 5, "end_ids": [2, 77]},
        [hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, [2, 77])],
    ),
    "bad words": (
        {"banned_sequences": BANNED},
        [hf.NoBadWordsLogitsProcessor([list(ids) for ids in BANNED])],
    ),
    "allowed ids": (
        {"allowed_mask": bytes([0b1001, 0, 0b10])},
        [hf.PrefixConstrainedLogitsProcessor(lambda *_: [0, 3, 17], num_beams=1)],
    ),
    "repetition in a window": (
        {"repetition_penalty": 1.7, "penalty_window": 6},
        [hf.RepetitionPenaltyLogitsProcessor(1.7, prompt_ignore_length=4)],
    ),
    "temperature": ({"temperature": 0.7}, [hf.TemperatureLogitsWarper(0.7)]),
    **{
        f"top_k {k}": ({**WARPED, "top_k": k}, [hf.TopKLogitsWarper(k)]) for k in (1, 40, 900, 5000)
    },
    **{f"top_p {p}": ({**WARPED, "top_p": p}, [hf.TopPLogitsWarper(p)]) for p in (0, 0.5, 0.99)},
    **{f"min_p {p}": ({**WARPED, "min_p": p}, [hf.MinPLogitsWarper(p)]) for p in (0.01, 1)},
    **{
        f"typical_p {p}": ({**WARPED, "typical_p": p}, [hf.TypicalLogitsWarper(p)])
        for p in (0.01, 0.3, 0.95)
    },
    "all in order": (
        {
            "logit_bias": {9: 12},
            "repetition_penalty": 1.3,
            "temperature": 2.5,
            "top_k": 300,
            "top_p": 0.9,
            "min_p": 0.05,
            "typical_p": 0.7,
        },
        [
            hf.SequenceBiasLogitsProcessor({(9,): 12.0}),
            hf.RepetitionPenaltyLogitsProcessor(1.3),
            hf.TemperatureLogitsWarper(2.5),
            hf.TopKLogitsWarper(300),
            hf.TopPLogitsWarper(0.9),
            hf.MinPLogitsWarper(0.05),
            hf.TypicalLogitsWarper(0.7),
        ],
    ),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_each_processor_matches_transformers(name, hardware):
    fields, processors = PROCESSORS[name]
    for last in range(5):
        history = torch.tensor([[*PROMPT, *OUTPUT[:-1], last]])
        expected = hf.LogitsProcessorList(processors)(history, TABLE[last][None].clone())
        torch.testing.assert_close(
            distribution(hardware, last, **fields),
            expected[0].log_softmax(-1),
            atol=1e-5,
            rtol=1e-6,
        )


def test_a_ban_does_not_reach_into_the_prompt(hardware):
    found = distribution(hardware, banned_sequences=[(PROMPT[-1], *OUTPUT, 7), (*OUTPUT, 8)])
    assert found.isinf().nonzero().flatten().tolist() == [8]


def test_penalties_follow_their_formulas(hardware):
    expected = TABLE[0].double()
    for id, count in Counter(OUTPUT).items():
        expected[id] -= 0.5 * count - 1.25
    for id, count in Counter(PROMPT + OUTPUT).items():
        expected[id] -= 2 * count / len(PROMPT + OUTPUT)
    found = distribution(hardware, frequency_penalty=0.5, presence_penalty=-1.25, share_penalty=2)
    torch.testing.assert_close(found, expected.log_softmax(-1).float())


@pytest.mark.parametrize("allowed", [[0], [3, 8, 255, 256], [1002, 1003, 5000]])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_mask_leaves_only_its_tokens(allowed, temperature, hardware):
    found = distribution(hardware, allowed=allowed, temperature=temperature)
    inside = [id for id in allowed if id < VOCAB]
    assert found.isfinite().nonzero().flatten().tolist() == inside
    torch.testing.assert_close(found[inside], TABLE[0, inside].log_softmax(-1))


def test_raw_logprobs_ignore_every_processor(hardware):
    found = distribution(hardware, logprobs="raw", **PROCESSORS["all in order"][0])
    torch.testing.assert_close(found, TABLE[0].log_softmax(-1))


def test_ties_survive_a_cut_and_are_listed_by_id(hardware):
    table = torch.zeros(1, VOCAB)
    table[0, [900, 4, 300, 17]] = torch.tensor([9.0, 8, 8, 8])
    found = distribution(hardware, table=table, temperature=1, top_k=2)
    assert found.isfinite().nonzero().flatten().tolist() == [4, 17, 300, 900]
    result = Steps().prompt(0, [0], top_n=6).run(runner_for(TableModel(table), hardware))
    assert result.details[0].top[0].ids == [900, 4, 17, 300, 0, 1]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-44},
        {"temperature": 1e30, "top_k": 1},
        {"temperature": math.inf, "top_k": 1},
        {"temperature": 1, "top_p": 1e-30},
        {"temperature": 1e-44, "typical_p": 0.5},
        {"logit_bias": {VOCAB: 100}, "end_ids": [VOCAB + 5], "min_new_tokens": 9},
    ],
    ids=str,
)
def test_extreme_values_come_to_the_best_token(fields, hardware):
    steps = Steps().prompt(0, [1], **fields).prompt(1, [2])
    result = steps.run(runner_for(TableModel(TABLE), hardware))
    assert result.token_ids == TABLE[1:3].argmax(-1).tolist()


def test_a_penalty_that_overflows_still_gives_a_token(hardware):
    best = int(TABLE[0].argmax())
    steps = Steps().prompt(0, [best, 0], repetition_penalty=1e-44, temperature=1)
    assert steps.run(runner_for(TableModel(TABLE), hardware)).token_ids[0] in (best, 0)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(varied):
    ids, chances = [0, 1, 255, 256, 700, 1002], torch.tensor([0.3, 0.02, 0.18, 0.25, 0.05, 0.2])
    table = torch.full((1, VOCAB), -1e4)
    table[0, ids] = chances.log()
    steps, draws = Steps(), 6000
    if varied == "seed":
        for slot in range(draws):
            steps.prompt(slot, [0], temperature=1, seed=slot)
    else:
        for slot in range(draws):
            steps.join(slot, [], prompt_length=1, temperature=1, seed=0)
            steps.computed[slot] = slot
            steps.row(slot)
    runner = runner_for(TableModel(table), max_sequences=draws, max_sequence_tokens=draws)
    counts = Counter(steps.run(runner).token_ids)
    assert sorted(counts) == ids
    expected = chances * draws
    chi_square = ((torch.tensor([counts[id] for id in ids]) - expected) ** 2 / expected).sum()
    assert chi_square < 20.5  # the 99.9th percentile, with five degrees of freedom


def test_the_hash_is_splitmix64():
    outputs = _splitmix(np.array([1234567], np.uint64), np.arange(3, dtype=np.uint64))
    assert outputs.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def random_request(rng, vocab):
    choices = {
        "logit_bias": {rng.randrange(vocab): 5.0},
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.37,
        "share_penalty": 0.9,
        "penalty_window": 3,
        "banned_sequences": [[rng.randrange(vocab) for _ in range(n)] for n in (1, 1, 2, 4)],
        "allowed_mask": rng.randbytes(vocab // 8),
        "min_new_tokens": 3,
        "end_ids": [rng.randrange(vocab)],
        "top_k": rng.choice([1, 7, 50, 4000]),
        "top_p": rng.choice([0.3, 0.9, 0.9999999]),
        "min_p": 0.003,
        "typical_p": 0.8,
        "top_n": rng.randint(1, 20),
        "score_prompt": True,
        "allowed": rng.sample(range(vocab), 200),
    }
    fields = {name: value for name, value in choices.items() if rng.random() < 0.3}
    return fields | {
        "tokens": [rng.randrange(vocab) for _ in range(rng.randint(1, 9))],
        "temperature": rng.choice([0, 0.6, 1.7]),
        "logprobs": rng.choice(["none", "raw", "processed"]),
        "seed": rng.getrandbits(64),
    }


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("vocab", "rounding"),  # bfloat16 makes many ties
    [(512, torch.float32), (50257, torch.bfloat16)],
    ids=str,
)
def test_a_row_is_bit_identical_in_any_batch_at_any_thread_count(vocab, rounding, threads):
    rng = random.Random(vocab)
    requests = [random_request(rng, vocab) for _ in range(40)] + [{"tokens": [1]}]
    model = TableModel(random_table(37, vocab).to(rounding).float())
    runner = runner_for(model)

    def run(indices):
        steps = Steps()
        for slot, index in enumerate(indices):
            steps.prompt(slot, **requests[index])
        return by_row(steps.run(runner))

    threads(1)
    alone = [run([index])[0] for index in range(len(requests))]
    for count, size in [(1, 41), (3, 41), (2, 1), (3, 1), (3, 2), (2, 7)]:
        threads(count)
        runner = runner_for(model, threads=count)
        order = rng.sample(range(len(requests)), len(requests))
        for start in range(0, min(len(order), 14 * size), size):
            indices = order[start : start + size]
            assert run(indices) == [alone[index] for index in indices]


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_logits_that_are_not_finite_fail_only_their_row(poison, hardware):
    rng, table = random.Random(0), TABLE.clone()
    table[1, 500] = poison
    table[2] = -math.inf
    requests = [random_request(rng, VOCAB) | {"tokens": [7, 8]} for _ in range(30)]

    def run(lasts):
        steps = Steps()
        for slot, (request, last) in enumerate(zip(requests, lasts, strict=True)):
            steps.prompt(slot, **request | {"tokens": [7, last]})
        runner = runner_for(TableModel(table), hardware)
        launched = runner.launch(steps.take())
        for slot in range(len(requests)):
            steps.row(slot)
        runner.launch(steps.take()).result()  # sent before the failures were known
        return by_row(launched.result())

    lasts = [1, 2, 3] * 10
    for last, found, healthy in zip(lasts, run(lasts), run([3] * 30), strict=True):
        if last == 3:
            assert found == healthy
        else:
            assert (found[0], found[2].error) == ([], NOT_FINITE)


def test_a_row_with_nothing_allowed_fails_alone(hardware):
    steps = Steps().prompt(0, [1], allowed=[2], end_ids=[2], min_new_tokens=1, temperature=1)
    result = (
        steps.prompt(1, [1], allowed=[]).prompt(2, [1]).run(runner_for(TableModel(TABLE), hardware))
    )
    assert result.token_counts == [0, 0, 1]
    assert [(d.chunk, d.error) for d in result.details] == [
        (0, NOTHING_ALLOWED),
        (1, NOTHING_ALLOWED),
    ]
