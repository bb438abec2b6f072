"""Crashes, and several replicas behind one queue."""

import random

import pytest

from shardline_router.scheduling.recovery import Recovery
from shardline_router.scheduling.steps import record
from shardline_router.scheduling.timeline import Stage
from tests.router.scheduling.pretend import Rig, alone

STEM = [0, 1, 2, 3] * 10


def run_with_poison(rig, recovery, poison, position):
    """The shards die whenever a step computes that position of that sequence."""
    verdicts = []
    while rig.scheduler.concurrent:
        plan = rig.scheduler.plan(rig.replica, rig.now)
        chunks = zip(plan.sequences, plan.starts, plan.lengths, strict=True)
        if any(each is poison and 0 <= position - start < length for each, start, length in chunks):
            verdicts.append(recovery.judge(rig.replica, rig.now, out_of_memory=False))
            rig.open(rig.replica)
        else:
            record(rig.replica, *rig.shards[rig.replica].run(plan), rig.now)
    return verdicts


def test_a_request_that_crashes_alone_is_failed_and_its_restarts_are_not_counted():
    rig, recovery = Rig(), Recovery(max_restarts=2)
    for _ in range(3):
        sequences = [rig.submit(new=10, seed=seed) for seed in range(5)]
        poison = sequences.pop(2)
        verdicts = run_with_poison(rig, recovery, poison, position=6)
        assert verdicts == [(True, None), (True, None), (True, poison)]
        assert all(each.tokens[3:] == alone(each) for each in sequences)


def test_unrelated_crashes_make_no_suspect():
    rig, recovery = Rig(), Recovery(max_restarts=10)
    bystander = rig.submit()
    for _ in range(5):
        rig.step(2)
        rig.scheduler.plan(rig.replica, rig.now)
        assert recovery.judge(rig.replica, rig.now, out_of_memory=False) == (True, None)
        rig.open(rig.replica)
    assert not bystander.suspect


def crash(rig, recovery, replica=None):
    """In the middle of a step."""
    replica = replica or rig.replica
    rig.scheduler.plan(replica, rig.now)
    verdict = recovery.judge(replica, rig.now, out_of_memory=False)
    rig.open(replica)
    return verdict


def test_a_suspect_gets_its_trial_although_earlier_crashes_have_used_up_the_restarts():
    rig, recovery = Rig(), Recovery(max_restarts=3)
    assert crash(rig, recovery) == crash(rig, recovery) == (True, None)
    poison = rig.submit()
    assert run_with_poison(rig, recovery, poison, position=0)[-1] == (True, poison)
    assert [crash(rig, recovery).restart for _ in range(2)] == [True, False]


def test_suspects_run_one_at_a_time_and_nobody_is_admitted_meanwhile():
    rig, recovery = Rig(), Recovery(max_restarts=9)
    first, second = rig.submit(), rig.submit()
    crash(rig, recovery), crash(rig, recovery)
    newcomer = rig.submit()
    assert [rig.step().sequences for _ in range(2)] == [[first], [second]]
    assert set(rig.step().sequences) == {first, second, newcomer}


def test_a_suspect_is_not_guilty_of_a_crash_while_the_last_ones_step_is_in_flight():
    rig, recovery = Rig({"steps_in_flight": 2}), Recovery(max_restarts=9)
    first, _ = rig.submit(), rig.submit()
    crash(rig, recovery), crash(rig, recovery)
    rig.scheduler.plan(rig.replica, rig.now)
    rig.scheduler.cancel(first, rig.now)
    assert crash(rig, recovery).culprit is None


def test_a_sequence_is_cleared_only_past_every_step_that_was_in_flight():
    rig, recovery = Rig({"steps_in_flight": 2}), Recovery(max_restarts=9)
    sequence = rig.submit()
    rig.scheduler.plan(rig.replica, rig.now)
    crash(rig, recovery)
    rig.step()
    assert sequence.crashes == 1
    rig.step()
    assert sequence.crashes == 0


def test_waiting_through_a_restart_is_booked_to_the_restart():
    rig = Rig(max_batch_size=1)
    rig.submit(new=2)
    waiter = rig.submit()
    rig.step()
    rig.replica.close(rig.now)
    rig.scheduler.explain_queue(rig.now)
    rig.step(100)
    assert rig.scheduler.queue.spent(waiter, rig.now)[Stage.QUEUE_RESTART] == 100


def test_restarts_are_limited_within_ten_minutes():
    def allowed(max_restarts, times):
        rig, recovery = Rig(), Recovery(max_restarts)
        return [recovery.judge(rig.replica, now, out_of_memory=False).restart for now in times]

    assert allowed(2, [0, 1, 599]) == [True, True, False]
    assert allowed(2, [0, 1, 600]) == [True, True, True]
    assert allowed(0, [0]) == [False]


def test_running_out_of_memory_halves_the_step_and_costs_no_restart():
    rig, recovery = Rig(), Recovery(max_restarts=1)
    long = rig.submit([1] * 400, new=2)
    sizes = []
    while (size := rig.scheduler.plan(rig.replica, rig.now).prefill_tokens) > 60:
        sizes.append(size)
        assert recovery.judge(rig.replica, rig.now, out_of_memory=True) == (True, None)
        rig.open(rig.replica)
    assert (sizes, size, long.suspect) == ([400, 400, 200, 100], 50, False)


def test_a_lowered_budget_comes_back_and_waits_longer_each_time_that_was_too_soon():
    rig, recovery = Rig(max_batch_prefill_tokens=256), Recovery(max_restarts=1)

    def steps_to_recover():
        long = rig.submit([1] * 400)
        assert rig.scheduler.plan(rig.replica, rig.now).prefill_tokens == 256
        recovery.judge(rig.replica, rig.now, out_of_memory=True)
        rig.open(rig.replica)
        assert rig.step().prefill_tokens == 128
        rig.scheduler.cancel(long, rig.now)
        began = rig.now - 1
        while rig.replica.prefill_budget.tokens < 256:
            rig.submit(new=1)
            rig.step()
        return rig.now - began

    assert [steps_to_recover() for _ in range(3)] == [200, 800, 3200]


def test_new_shards_start_from_the_largest_step_that_has_fitted():
    rig, recovery = Rig(max_batch_prefill_tokens=256), Recovery(max_restarts=9)
    rig.submit([1] * 256, new=240)
    rig.scheduler.plan(rig.replica, rig.now)
    recovery.judge(rig.replica, rig.now, out_of_memory=True)
    rig.open(rig.replica)
    rig.finish()
    assert rig.replica.prefill_budget.tokens == 256  # though only decodes have run since it fell
    rig.submit([2] * 200)
    rig.step()
    crash(rig, recovery)
    assert rig.replica.prefill_budget.tokens == 200


def test_replayed_sequences_are_exempt_from_the_queue_limit():
    rig = Rig(max_queued_requests=0)
    sequences = [rig.submit(new=5, seed=seed) for seed in range(6)]
    rig.step(2)
    rig.replica.close(rig.now)
    assert (rig.scheduler.placed, len(rig.scheduler.queue)) == (6, 0)
    rig.open(rig.replica)
    rig.finish()
    assert all(each.tokens[3:] == alone(each) for each in sequences)


def loads(rig):
    return [len(replica.members) for replica in rig.scheduler.replicas]


def test_the_batch_limit_holds_for_each_replica_and_load_is_spread():
    rig = Rig(replicas=3, max_batch_size=4)
    rig.submit(count=6)
    rig.step()
    assert loads(rig) == [2, 2, 2]
    rig.submit(count=10)
    rig.step()
    assert (loads(rig), len(rig.scheduler.queue)) == ([4, 4, 4], 4)


def test_a_prefix_stays_on_one_replica_until_that_is_much_busier():
    rig = Rig({"share_prefixes": True}, replicas=2, waiting_served_ratio=0)
    rig.submit(STEM, count=6)
    rig.step()
    assert loads(rig) == [6, 0]
    rig.submit(STEM, count=14)
    rig.step()
    assert loads(rig) == [10, 10]


@pytest.mark.parametrize("shared", [16, 32, 56])  # of 64 prompt tokens
def test_two_replicas_keep_the_hit_rate_of_one(shared):
    def cached_tokens(replicas):
        """Six prefixes, in a cache that cannot keep every prompt."""
        rng = random.Random(shared)
        rig = Rig({"share_prefixes": True, "block_count": 256}, replicas, max_batch_size=8)
        for _ in range(300):
            own = rng.choices(range(256), k=64 - shared)
            rig.submit([10 + rng.randrange(6)] * shared + own, new=rng.randint(2, 12))
            if rng.random() < 0.6:
                rig.step(2)
        rig.finish()
        return sum(replica.tally.cached_tokens for replica in rig.scheduler.replicas)

    one = cached_tokens(1)
    assert one > 0.8 * 300 * shared
    assert cached_tokens(2) >= 0.9 * one


def test_the_sequences_of_a_lost_replica_finish_on_the_others():
    rig = Rig(replicas=2, max_batch_size=3)
    sequences = [rig.submit(new=9, seed=seed) for seed in range(8)]
    rig.step(3)
    rig.replica.close(rig.now)
    rig.finish()
    assert all(each.tokens[3:] == alone(each) for each in sequences)


def test_each_replica_has_its_own_restarts_and_keeps_its_suspects():
    rig, recovery = Rig(replicas=4), Recovery(max_restarts=1)
    assert all(crash(rig, recovery, replica).restart for replica in rig.scheduler.replicas)
    suspect = rig.submit()
    crash(rig, recovery), crash(rig, recovery)
    rig.replica.close(rig.now)
    rig.step(3)
    assert suspect in rig.replica and not suspect.generated


def test_newcomers_do_not_take_the_blocks_that_a_stranded_sequence_waits_for():
    rig = Rig({"block_count": 12}, replicas=2, waiting_served_ratio=0)
    stranded = rig.submit(STEM, new=5)
    for step in range(30):
        rig.submit([1] * 12, new=3)
        rig.step()
        if step == 0:
            rig.replica.close(rig.now)
    assert stranded.ended


def test_a_replica_that_admits_now_comes_before_an_emptier_one_that_does_not():
    rig = Rig(replicas=2, waiting_served_ratio=9, max_waiting_tokens=5)
    rig.submit(count=3)
    rig.step(5)
    rig.scheduler.replicas[1].policy.steps_since_admission = 0
    rig.submit()
    rig.step()
    assert loads(rig) == [3, 1]
