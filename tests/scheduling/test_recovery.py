"""Crashes, and several groups behind one queue."""

from shardline_router.scheduling.recovery import Recovery
from tests.scheduling.pretend import Rig, alone

STEM = [0, 1, 2, 3] * 10


def run_with_poison(rig, recovery, poison, position):
    """The shards die whenever a step computes that position of that sequence."""
    verdicts = []
    while rig.scheduler.concurrent:
        plan = rig.scheduler.plan(rig.group, rig.now)
        rows = zip(plan.sequences, plan.starts, plan.lengths, strict=True)
        if any(each is poison and 0 <= position - start < length for each, start, length in rows):
            verdicts.append(recovery.judge(rig.group, rig.now, out_of_memory=False))
            rig.open(rig.group)
        else:
            rig.group.record(*rig.shards[rig.group].run(plan), rig.now)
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
        rig.scheduler.plan(rig.group, rig.now)
        assert recovery.judge(rig.group, rig.now, out_of_memory=False) == (True, None)
        rig.open(rig.group)
    assert not bystander.suspect


def test_restarts_are_limited_within_ten_minutes():
    def allowed(max_restarts, times):
        rig, recovery = Rig(), Recovery(max_restarts)
        return [recovery.judge(rig.group, now, out_of_memory=False).restart for now in times]

    assert allowed(2, [0, 1, 599]) == [True, True, False]
    assert allowed(2, [0, 1, 600]) == [True, True, True]
    assert allowed(0, [0]) == [False]


def test_running_out_of_memory_halves_the_step_and_costs_no_restart():
    rig, recovery = Rig(), Recovery(max_restarts=1)
    long = rig.submit([1] * 400, new=2)
    sizes = []
    while (size := rig.scheduler.plan(rig.group, rig.now).prefill_tokens) > 60:
        sizes.append(size)
        assert recovery.judge(rig.group, rig.now, out_of_memory=True) == (True, None)
        rig.open(rig.group)
    assert (sizes, size, long.suspect) == ([400, 200, 100], 50, False)


def test_replayed_sequences_are_exempt_from_the_queue_limit():
    rig = Rig(max_queued_requests=0)
    sequences = [rig.submit(new=5, seed=seed) for seed in range(6)]
    rig.step(2)
    rig.group.close(rig.now)
    assert (rig.scheduler.placed, len(rig.scheduler.queue)) == (6, 0)
    rig.open(rig.group)
    rig.finish()
    assert all(each.tokens[3:] == alone(each) for each in sequences)


def loads(rig):
    return [len(group.members) for group in rig.scheduler.groups]


def test_the_batch_limit_holds_for_each_replica_and_load_is_spread():
    rig = Rig(groups=3, max_batch_size=4)
    rig.submit(count=6)
    rig.step()
    assert loads(rig) == [2, 2, 2]
    rig.submit(count=10)
    rig.step()
    assert (loads(rig), len(rig.scheduler.queue)) == ([4, 4, 4], 4)


def test_a_prefix_stays_on_one_replica_until_that_is_much_busier():
    rig = Rig({"share_prefixes": True}, groups=2, waiting_served_ratio=0)
    rig.submit(STEM, count=6)
    rig.step()
    assert loads(rig) == [6, 0]
    rig.submit(STEM, count=14)
    rig.step()
    assert loads(rig) == [10, 10]


def test_the_sequences_of_a_lost_replica_finish_on_the_others():
    rig = Rig(groups=2, max_batch_size=3)
    sequences = [rig.submit(new=9, seed=seed) for seed in range(8)]
    rig.step(3)
    rig.group.close(rig.now)
    rig.finish()
    assert all(each.tokens[3:] == alone(each) for each in sequences)
