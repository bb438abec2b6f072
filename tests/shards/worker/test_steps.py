import math
import random
from collections import deque

import psutil
import pytest
import torch

from shardline_proto.shard_pb2 import Step
from shardline_shards.hardware.cpu import Cpu
from shardline_shards.worker.results import NOT_FINITE
from tests.shards.worker.harness import (
    LateDevice,
    Steps,
    TableModel,
    by_row,
    random_table,
    runner_for,
)

VOCAB = 301
TABLE = random_table(VOCAB, VOCAB)
SAMPLED = {"temperature": 1.5, "frequency_penalty": 3, "logprobs": "processed", "top_n": 2}


def test_a_step_becomes_a_batch():
    model, steps = TableModel(TABLE), Steps()
    step = steps.join(9, range(100, 140)).join(4, [7, 8]).take()
    step.MergeFrom(
        Step(
            new_blocks=[*(9, 0, 0, 5), *(4, 0, 0, 3), *(9, 0, 1, 1)],
            slots=[9, 4],
            starts=[14, 0],
            lengths=[4, 3],
            sample_counts=[0, 2],
            draft_ids=[55],
        )
    )
    runner_for(model).launch(step)
    [batch] = model.batches
    assert batch.token_ids.tolist() == [114, 115, 116, 117, 7, 8, 55]
    assert batch.positions.tolist() == [14, 15, 16, 17, 0, 1, 2]
    assert batch.cache_slots[0].tolist() == [94, 95, 16, 17, 48, 49, 50]
    assert batch.query_starts.tolist() == [0, 4, 7]
    assert batch.context_lengths.tolist() == [18, 3]
    assert (batch.block_tables[0][0].tolist(), batch.block_tables[0][1, 0]) == ([5, 1], 3)
    assert (batch.max_query_length, batch.max_context_length) == (4, 18)
    assert all(x.dtype == torch.int32 and x.is_contiguous() for x in batch.tensors())
    assert model.logit_rows == [2]


def test_steps_that_sample_nothing_are_answered():
    model, steps = TableModel(TABLE), Steps(step=Step(epoch=3, id=8))
    runner = runner_for(model)
    result = steps.join(0, [1, 2, 3]).run(runner)
    assert (result.epoch, result.id, result.token_counts) == (3, 8, [])
    assert steps.row(0, 2, samples=0).run(runner).token_counts == [0]
    assert model.logit_rows == []
    assert steps.row(0).run(runner).token_ids == [TABLE[3].argmax()]


def generate(tokens, count, **fields):
    runner, steps = runner_for(TableModel(TABLE)), Steps().prompt(0, tokens, **fields)
    first = by_row(steps.run(runner))
    return first + [by_row(steps.row(0).run(runner))[0] for _ in range(count - 1)]


def test_greedy_rows_follow_their_own_samples():
    expected = [5]
    for _ in range(40):
        expected.append(int(TABLE[expected[-1]].argmax()))
    assert [ids[0] for ids, _, _ in generate([5], 40)] == expected[1:]


def test_a_sequence_resumes_where_it_was():
    whole = generate([5, 6], 20, seed=4, **SAMPLED)
    known = [5, 6, *(ids[0] for ids, _, _ in whole[:12])]
    assert generate(known, 8, prompt_length=2, seed=4, **SAMPLED) == whole[12:]
    assert generate([5, 6], 20, seed=5, **SAMPLED) != whole


@pytest.mark.parametrize("fields", [{"top_n": 1}, SAMPLED], ids=["greedy", "sampled"])
def test_drafts_change_no_output(fields):
    whole = generate([5, 6], 8, **fields)
    ids, logprobs = [row[0][0] for row in whole], [row[1][0] for row in whole]
    steps, runner = Steps(), runner_for(TableModel(TABLE))
    for right in range(5):  # a wrong draft, then right ones that must not count
        drafts = [(id + (index == right)) % VOCAB for index, id in enumerate(ids[:4])]
        steps.prompt(right, [5, 6], drafts, **fields)
    for right, row in enumerate(by_row(steps.run(runner))):
        assert row[:2] == (ids[: right + 1], logprobs[: right + 1])
        assert list(row[2].top) == [found[2].top[0] for found in whole[: right + 1]]
        steps.computed[right] = 2 + right
        steps.row(right)
    assert by_row(steps.run(runner)) == whole[1:6]


def test_a_fault_after_a_wrong_draft_does_not_count():
    table = TABLE.clone()
    table[9] = math.nan
    table[5, 9], table[6, 9] = -99, 99
    steps = Steps().prompt(0, [5], drafts=[9]).prompt(1, [6], drafts=[9])
    result = steps.run(runner_for(TableModel(table)))
    assert result.token_counts == [1, 0]
    assert [(detail.chunk, detail.error) for detail in result.details] == [(1, NOT_FINITE)]


def test_a_prompt_is_scored_in_chunks_and_in_bounded_pieces():
    hardware, model = Cpu(), TableModel(TABLE)
    hardware.max_logits = 7 * VOCAB
    prompt = random.Random(0).sample(range(VOCAB), 40)
    runner, steps = runner_for(model, hardware), Steps()
    steps.join(0, [*prompt, 1, 2], prompt_length=40, score_prompt=True, top_n=3, temperature=2)
    steps.prompt(1, [3, 4])
    first = by_row(steps.row(0, 25, samples=0).run(runner))
    [second] = by_row(steps.row(0, 17).run(runner))
    assert first[0][2] is None
    details = first[1][2], second[2]
    expected = TABLE[prompt[:-1]].log_softmax(-1)
    logprobs = [value for detail in details for value in detail.prompt_logprobs]
    assert logprobs == pytest.approx(expected[range(39), prompt[1:]].tolist(), abs=1e-5)
    tops = [list(top.ids) for detail in details for top in detail.prompt_top]
    assert tops == expected.topk(3).indices.tolist()
    places = expected.argsort(descending=True).argsort()[range(39), prompt[1:]]
    assert [rank for detail in details for rank in detail.prompt_ranks] == (places + 1).tolist()
    assert max(model.logit_rows) == 7
    assert sum(model.logit_rows) == 39 + 2


def test_a_fault_in_a_scored_prompt_fails_its_row():
    table = TABLE.clone()
    table[9, 0] = math.nan
    steps = Steps().prompt(0, [9, 1, 2], score_prompt=True).prompt(1, [1, 2], score_prompt=True)
    failed, healthy = by_row(steps.run(runner_for(TableModel(table))))
    assert (failed[0], failed[2].error) == ([], NOT_FINITE)
    assert (len(healthy[0]), len(healthy[2].prompt_logprobs)) == (1, 1)


def busy_steps(seed):
    """Sequences that start, skip steps, and are replaced while a step of theirs is in flight."""
    rng, steps = random.Random(seed), Steps()
    for _ in range(60):
        for slot in rng.sample(range(6), rng.randint(0, 6)):
            if slot not in steps.computed or rng.random() < 0.3:
                tokens = [rng.randrange(VOCAB) for _ in range(rng.randint(1, 4))]
                fields = rng.choice([{}, SAMPLED, {"score_prompt": True}])
                steps.prompt(slot, tokens, seed=rng.getrandbits(64), **fields)
            else:
                steps.row(slot)
        yield steps.take()


@pytest.mark.parametrize("depth", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_steps_launched_before_the_last_result_give_the_same_output(depth, seed):
    patient, eager = runner_for(TableModel(TABLE)), runner_for(TableModel(TABLE), LateDevice())
    expected, found, flying = [], [], deque()
    for step in busy_steps(seed):
        expected.append(by_row(patient.launch(step).result()))
        flying.append(eager.launch(step))
        if len(flying) == depth:
            assert not flying[-2].done.query() or not flying[-2].step.slots  # nobody waited for it
            found.append(by_row(flying.popleft().result()))
    assert found + [by_row(launched.result()) for launched in flying] == expected


def test_unused_slots_cost_no_memory():
    before = psutil.Process().memory_info().rss
    runner = runner_for(TableModel(TABLE), max_sequences=10_000, max_sequence_tokens=1 << 20)
    steps = Steps()
    for slot in range(0, 10_000, 50):
        steps.prompt(slot, [5])
    assert steps.run(runner).token_ids == [TABLE[5].argmax()] * 200
    assert psutil.Process().memory_info().rss - before < 100e6  # the tables span 44 GB
