"""Several keys in the pure scheduler, and each key's own limits."""

from collections import Counter
from contextlib import suppress

import pytest

from shardline_router.errors import InvalidRequest, Overloaded, RateLimited
from tests.router.scheduling.pretend import Rig, account, limits

FULL = [
    {"max_concurrent_requests": 16},
    {"max_concurrent_requests": 16, "max_batch_size": 4},
    {"max_batch_size": 8, "max_queued_requests": 0},
    {"max_batch_size": 8, "max_queued_requests": 8},
]


def flood(rig, key, count=8, new=10, **fields):
    """Ten times what any of these servers can hold."""
    accepted = []
    for _ in range(160 // count):
        with suppress(Overloaded):
            accepted.append(rig.submit(new=new, count=count, key=key, **fields))
    return accepted


@pytest.mark.parametrize("settings", FULL)
def test_beside_a_flood_a_light_key_is_never_refused_and_takes_the_next_place(settings):
    rig, heavy, light = Rig(**settings), account("heavy"), account("light")
    for _ in range(20):
        flood(rig, heavy, priority=-100)
        rig.step()
        flood(rig, heavy, priority=-100)
        own, running = rig.submit(new=2, key=light), set(rig.replica.members)
        while own not in rig.replica:
            assert running.issuperset(rig.replica.members)
            assert len(rig.replica.members) <= rig.scheduler.limits.places
            rig.step()
            flood(rig, heavy, priority=-100)
        while not own.ended:
            rig.step()
        waits = {stage for stage, time in own.timeline.seconds(rig.now).items() if time}
        assert waits <= {
            "queue_batch_size",
            "queue_share",
            "queue_step",
            "queue_concat_policy",
            "prefill",
            "decode",
        }


@pytest.mark.parametrize("settings", FULL)
def test_a_lone_key_can_fill_the_server_and_no_more(settings):
    rig = Rig(**settings)
    room = settings.get("max_concurrent_requests") or 8 + settings["max_queued_requests"]
    assert len(flood(rig, account("lone"), count=1)) == room
    assert rig.scheduler.standby == 0


@pytest.mark.parametrize(("weight", "long"), [(1, 5), (3, 5), (1, 40)])
def test_service_is_shared_by_tokens_and_weight(weight, long):
    rig, served = Rig(max_batch_size=4, max_concurrent_requests=64), Counter()
    lengths = {account("a", weight=weight): 5, account("b"): long}
    sequences = []
    for _ in range(1000):
        for key, new in lengths.items():
            if sum(each.key is key for each in rig.scheduler.queue) < 8:
                sequences.append(rig.submit(new=new, key=key))
        rig.step()
    for each in sequences:
        served[each.key.name] += len(each.tokens) * bool(each.generated)
    assert served["a"] / served["b"] == pytest.approx(weight, rel=0.1)


def test_a_key_that_is_not_next_waits_for_its_share():
    rig, first, second = Rig(max_batch_size=1), account("first"), account("second")
    rig.submit(key=first)
    rig.step()
    again, other = rig.submit(key=first), rig.submit(key=second)
    rig.step(3)
    assert [each.lane.reasons.stage for each in (again, other)] == [
        "queue_share",
        "queue_batch_size",
    ]


def test_lower_limits_end_nothing_and_hold_for_what_comes_next():
    rig = Rig(max_batch_size=4)
    sequences = [rig.submit(new=5) for _ in range(8)]
    rig.step()
    rig.scheduler.set_limits(limits(max_batch_size=1, max_concurrent_requests=2))
    with pytest.raises(Overloaded):
        rig.submit()
    assert [len(rig.step().slots) for _ in range(6)] == [4, 4, 4, 4, 1, 1]
    rig.finish()
    assert [each.generated for each in sequences] == [5] * 8


def test_a_keys_sequences_are_limited():
    key = account("team", max_concurrent_requests=3)
    key.enter("first", 2, now=0)
    with pytest.raises(RateLimited, match="max-concurrent-requests of the key team is 3"):
        key.enter("second", 2, now=0)
    with pytest.raises(InvalidRequest, match="needs 4 sequences"):
        key.enter("third", 4, now=0)
    key.leave("first", now=0)
    key.enter("second", 3, now=0)


def test_tokens_a_minute_count_prompts_and_outputs_and_come_back_with_time():
    key, generated = account("team", tokens_per_minute=600), [0]
    key.enter("request", 1, now=100)
    key.charge(500, 0, now=100)
    key.follow("request", generated)
    generated[0] = 300
    with pytest.raises(RateLimited) as refusal:
        key.check_tokens(100, now=100)
    assert refusal.value.retry_after == 30  # 300 tokens are lacking, and 10 come each second
    with pytest.raises(RateLimited):
        key.check_tokens(100, now=129)
    key.check_tokens(100, now=130)
    with pytest.raises(InvalidRequest, match="601 tokens"):
        key.check_tokens(601, now=1000)
