import random

import pytest

from shardline_router.errors import InvalidRequest, Overloaded
from shardline_router.scheduling.timeline import Stage
from tests.router.scheduling.pretend import Rig


def concats(rig):
    return [(len(each.sequences), each.concat) for each in rig.scheduler.take_admissions()]


def running(count, **options):
    rig = Rig(**options)
    rig.submit(count=count)
    rig.step()
    assert concats(rig) == [(count, None)]
    return rig


def test_a_full_batch_admits_nobody_however_long_they_wait():
    rig = running(10, max_batch_size=10)
    rig.submit(count=30)
    for _ in range(50):
        assert len(rig.step().slots) == 10
    assert (rig.scheduler.placed, len(rig.scheduler.queue)) == (10, 30)
    assert rig.scheduler.queue.reason is Stage.QUEUE_BATCH_SIZE


@pytest.mark.parametrize("seed", range(20))
def test_a_burst_of_40_loses_exactly_10_however_it_interleaves_with_steps(seed):
    rig, rng, refused = Rig(max_batch_size=10, max_queued_requests=20), random.Random(seed), 0
    for _ in range(40):
        try:
            rig.submit()
        except Overloaded:
            refused += 1
        if rng.random() < seed / 20:
            rig.step()
    assert refused == 10


def test_newcomers_join_once_the_ratio_is_met():
    rig = running(10)
    rig.submit(count=2)
    rig.step()
    assert concats(rig) == []
    assert rig.scheduler.queue.reason is Stage.QUEUE_CONCAT_POLICY
    rig.submit()
    rig.step()
    assert concats(rig) == [(3, "backpressure")]


def test_one_newcomer_joins_after_max_waiting_tokens_steps():
    rig = running(10, max_waiting_tokens=5)
    rig.submit()
    rig.step(4)
    assert concats(rig) == []
    rig.step()
    assert concats(rig) == [(1, "wait_exceeded")]
    rig.submit()
    rig.step(4)
    assert concats(rig) == []  # the count has begun again


def test_the_minimum_counts_only_those_that_have_blocks():
    rig = running(10, capacity={"block_count": 13})
    rig.submit(count=2)
    rig.submit([1] * 8)
    rig.step()
    assert concats(rig) == []


def test_wait_exceeded_wins_when_both_hold():
    rig = running(10, max_waiting_tokens=5)
    rig.step(5)
    rig.submit(count=3)
    rig.step()
    assert concats(rig) == [(3, "wait_exceeded")]


def test_the_minimum_never_exceeds_the_free_places():
    rig = running(9, max_batch_size=10)
    rig.submit()
    rig.step()
    assert concats(rig) == [(1, "backpressure")]


def test_a_place_needs_no_prefill_budget():
    rig = Rig(max_batch_prefill_tokens=4)
    rig.submit([1] * 20, count=5)
    assert rig.step().lengths == [4]
    assert rig.scheduler.placed == 5


def test_the_head_of_the_queue_is_never_skipped():
    rig = running(1, capacity={"block_count": 30})
    large, small = rig.submit([1] * 119, new=1), rig.submit()
    rig.step()
    assert list(rig.scheduler.queue) == [large, small]
    assert rig.scheduler.queue.reason is Stage.QUEUE_KV_MEMORY


def test_with_no_queue_a_request_runs_at_once_or_is_refused():
    rig = running(10, max_batch_size=11, max_queued_requests=0)
    assert rig.submit().slot is not None
    with pytest.raises(Overloaded, match="--max-queued-requests is 0"):
        rig.submit()


def test_with_the_batch_and_the_queue_full_a_request_is_refused_before_validation():
    rig = running(2, max_batch_size=2, max_queued_requests=1)
    rig.submit()
    with pytest.raises(Overloaded, match="--max-queued-requests is 1"):
        rig.scheduler.reserve(1)
    with pytest.raises(InvalidRequest):
        rig.submit(count=4)


def test_a_request_is_refused_whole():
    rig = running(1, max_batch_size=2, max_queued_requests=1)
    with pytest.raises(Overloaded):
        rig.submit(count=3)
    assert (rig.scheduler.concurrent, concats(rig)) == (1, [])


@pytest.mark.parametrize(
    "options",
    [
        {"max_concurrent_requests": 3},
        {"max_batch_size": 2, "max_queued_requests": 1},
        {"max_queued_requests": 1, "capacity": {"block_count": 2}},
    ],
)
def test_what_an_idle_server_could_not_take_is_invalid_and_not_overload(options):
    rig = Rig(**options)
    with pytest.raises(InvalidRequest, match="needs 4 sequences"):
        rig.submit(new=1, count=4)
    rig.submit(new=1, count=3)


def test_sequences_being_validated_count_as_concurrent():
    rig = running(2, max_concurrent_requests=3)
    rig.scheduler.reserve(1)
    with pytest.raises(Overloaded, match="--max-concurrent-requests is 3"):
        rig.scheduler.reserve(1)


def test_priority_orders_the_queue_but_never_evicts():
    rig = running(1, max_batch_size=1)
    late, usual, urgent = (rig.submit(priority=priority) for priority in (1, 0, -1))
    rig.step()
    assert list(rig.scheduler.queue) == [urgent, usual, late]


def test_a_low_priority_does_not_starve_under_endless_urgent_load():
    rig = Rig(max_batch_size=1)
    patient = rig.submit(new=1, priority=3)
    for _ in range(30):
        rig.submit(new=1)
        rig.submit(new=1)
        rig.step()
        assert patient.generated == (rig.now > 30)
    rig.step()
    assert patient.generated == 1


def test_an_idle_group_gathers_for_the_queue_delay_or_until_full():
    rig = Rig(max_queue_delay=2.0, max_batch_size=3)
    rig.submit(new=1)
    assert rig.step(2) is None
    assert rig.scheduler.delay_ends == 2.0
    assert len(rig.step().slots) == 1
    rig.submit(count=3)
    assert len(rig.step().slots) == 3


def test_the_queue_time_is_split_by_what_held_the_head():
    rig = Rig(max_batch_size=2, waiting_served_ratio=0)
    rig.submit(new=4, count=2)
    rig.step()
    waiter = rig.submit(new=3)
    rig.finish()
    stages = {stage: time for stage, time in waiter.timeline.seconds(rig.now).items() if time}
    assert stages == {Stage.QUEUE_BATCH_SIZE: 3, Stage.PREFILL: 1, Stage.DECODE: 2}
