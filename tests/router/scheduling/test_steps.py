"""Chunking, preemption, the prefix cache and drafts."""

import pytest

from shardline_router.scheduling.cost import StepCost
from shardline_router.scheduling.drafts import Drafter
from shardline_router.scheduling.steps import record
from shardline_router.scheduling.timeline import Stage
from tests.router.scheduling.pretend import Rig, alone

SHARING = {"share_prefixes": True}
STEM = [0, 1, 2, 3] * 10


def test_a_step_is_a_prefill_while_it_holds_any_prompt_token():
    rig = Rig(max_batch_prefill_tokens=8)
    rig.submit()
    rig.step()
    rig.submit([1] * 20)
    plans = [rig.step() for _ in range(4)]
    assert [plan.lengths for plan in plans] == [[1, 8], [1, 8], [1, 4], [1, 1]]
    assert [plan.method for plan in plans] == ["prefill"] * 3 + ["decode"]


def test_chunks_beside_a_stream_are_capped_by_cost_and_shrink_as_the_context_grows():
    cost = StepCost(step_seconds=0.005, token_seconds=0.001, pair_seconds=0.00001)
    rig = Rig({"cost": cost})
    rig.submit()
    rig.step()
    long = rig.submit([1] * 400, new=1)
    chunks = []
    while not long.ended:
        plan = rig.step()
        chunks.append(plan.lengths[1])
        pairs = sum(range(plan.starts[1], plan.starts[1] + plan.lengths[1]))
        assert plan.lengths[1] * 0.001 + pairs * 0.00001 <= 0.12
    assert chunks == sorted(chunks, reverse=True) and chunks[0] > 2 * chunks[-2] > 40


def test_the_least_urgent_and_then_the_newest_is_preempted_and_nobody_joins_meanwhile():
    rig = Rig({"block_count": 6}, waiting_served_ratio=0)
    idler, first, second = (rig.submit([1] * 8, new=12, priority=p) for p in (1, 0, 0))
    rig.step(2)
    assert [each.timeline.stage for each in (first, second, idler)] == [
        Stage.DECODE,
        Stage.DECODE,
        Stage.PREEMPTED,
    ]
    rig.step(4)
    assert second.timeline.stage is Stage.PREEMPTED
    newcomer = rig.submit([1], new=1)
    rig.step()
    assert rig.replica.cache.managers[0].pool.available and newcomer not in rig.replica
    rig.finish()
    assert all(each.tokens[8:] == alone(each) for each in (idler, first, second))


@pytest.mark.parametrize("budget", [4096, 12])
def test_requests_that_arrive_together_compute_their_common_prefix_once(budget):
    rig = Rig(SHARING, max_batch_prefill_tokens=budget)
    sequences = [rig.submit([*STEM, tail], new=2) for tail in range(4)]
    rig.finish()
    assert [each.cached_tokens for each in sequences] == [0, 40, 40, 40]


@pytest.mark.parametrize(
    ("options", "cached"),
    [({}, 36), ({"cache_salt": "other"}, 0), ({"score_prompt": True}, 0)],
)
def test_a_repeat_recomputes_its_last_token_and_salts_and_scoring_share_nothing(options, cached):
    rig = Rig(SHARING)
    rig.submit(STEM, new=1)
    rig.finish()
    again = rig.submit(STEM, new=1, **options)
    rig.finish()
    assert again.cached_tokens == cached


def test_generated_tokens_are_cached_for_the_next_turn():
    rig = Rig(SHARING)
    first = rig.submit(STEM, new=9)
    rig.finish()
    second = rig.submit([*first.tokens, 1, 2], new=1)
    rig.finish()
    assert second.cached_tokens == 48


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    rig = Rig(SHARING | {"block_count": 6})

    def cached(token, length=9):
        each = rig.submit([token] * length, new=1)
        rig.finish()
        return each.cached_tokens

    assert [cached(0), cached(1), cached(0), cached(2)] == [0, 0, 8, 0]
    assert [cached(0), cached(1)] == [8, 4]


def test_without_the_prefix_cache_the_same_few_blocks_are_reused():
    rig, used = Rig(), set()
    for token in range(4):
        each = rig.submit([token] * 8, new=2)
        used.update(rig.step().new_blocks[3::4], rig.step().new_blocks[3::4])
        assert each.ended and each.cached_tokens == 0
    assert used == {0, 1, 2}


def test_drafts_follow_the_longest_and_latest_match():
    assert Drafter().propose([1, 2, 3, 4, 9, 3, 7, 1, 2, 3], 3) == [4, 9, 3]
    assert Drafter().propose([1, 2, 5, 1, 2, 6, 1, 2], 2) == [6, 1]
    assert Drafter().propose([7, 8, 7, 8], 5) == [7, 8, 7, 8, 7]
    assert Drafter().propose([1, 2, 3], 3) == Drafter().propose([1], 3) == []


def test_drafts_back_off_after_misses():
    drafter, tried = Drafter(), []
    for step in range(20):
        if drafter.propose([1] * 8, 3):
            tried.append(step)
            drafter.learn(accepted=0)
    assert tried == [0, 2, 5, 10, 19]


def test_a_sequence_whose_drafts_miss_gets_few():
    rig = Rig({"speculate": 3})
    sequence = rig.submit([0, 1] * 8)
    rig.step()
    guessed = 0
    for _ in range(30):
        plan = rig.scheduler.plan(rig.replica, rig.now)
        guessed += bool(plan.draft_ids)
        record(rig.replica, [1], [1 - plan.draft_ids[0] if plan.draft_ids else 0], rig.now)
    assert (guessed, sequence.generated) == (5, 31)


@pytest.mark.parametrize(("count", "drafts"), [(4, True), (5, False)])
def test_a_large_batch_gets_no_drafts(count, drafts):
    rig = Rig({"speculate": 3, "cost": StepCost(step_seconds=0.004, token_seconds=0.001)})
    rig.submit(STEM, count=count)
    assert any(rig.step().draft_ids for _ in range(10)) == drafts


def plans_ahead(rig):
    """Whether a second step is planned before the next one is recorded."""
    assert rig.scheduler.plan(rig.replica, rig.now)
    return rig.scheduler.plan(rig.replica, rig.now) is not None


@pytest.mark.parametrize("whole_steps", [False, True])
@pytest.mark.parametrize("case", ["decoding", "prefilling", "guided", "waiting"])
def test_whole_steps_overlap_only_while_every_member_decodes(whole_steps, case):
    rig = Rig({"steps_in_flight": 2, "whole_steps": whole_steps}, waiting_served_ratio=0)
    rig.submit()
    rig.step()
    if case == "waiting":
        rig.scheduler.plan(rig.replica, rig.now)
        rig.submit()
        assert (rig.scheduler.plan(rig.replica, rig.now) is None) == whole_steps
        return
    other = rig.submit(grammar=object() if case == "guided" else None)
    if case != "prefilling":
        other.mask = b"\xff" * 32
        rig.step()
        other.mask = b"\xff" * 32 if case == "guided" else None
    assert plans_ahead(rig) == (case == "decoding" or not whole_steps)


@pytest.mark.parametrize(("last", "overlaps"), [(50, True), (2, False)])
def test_a_sequence_waits_for_its_token_only_if_drafts_could_follow(last, overlaps):
    rig = Rig({"steps_in_flight": 2, "speculate": 3})
    rig.submit([1, 2, 3, 4])
    rig.scheduler.plan(rig.replica, rig.now)
    record(rig.replica, [1], [last], rig.now)
    assert plans_ahead(rig) == overlaps
