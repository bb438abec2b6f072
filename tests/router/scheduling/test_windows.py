"""Layers with a sliding window give back the blocks that it has passed."""

import random

from shardline_router.scheduling.cache.manager import CacheSpec
from shardline_router.scheduling.steps import record
from tests.router.scheduling.pretend import Rig, alone

TEXT = random.Random(0).choices(range(4), k=300)


def test_a_window_of_4096_holds_about_4096_tokens_at_any_length():
    caches = (CacheSpec(4096), CacheSpec(1024, window=4096))
    rig = Rig({"block_size": 16, "caches": caches}, max_total_tokens=60_000)
    sequence = rig.submit([1] * 40_000, new=10_000)
    full, windowed = (manager.pool for manager in rig.replica.cache.managers)
    held, whole = set(), 0
    while plan := rig.scheduler.plan(rig.replica, 0):
        held.add(16 * windowed.in_use)
        whole = 16 * full.in_use
        record(rig.replica, plan.sample_counts, [1] * plan.sample_counts[0], 0)
    assert (sequence.generated, whole) == (10_000, 50_000)
    assert held == {4096, 4096 + 16}


def test_long_sequences_share_a_cache_that_could_hold_none_of_them_whole():
    rig = Rig({"caches": (CacheSpec(32, window=16),)}, max_batch_prefill_tokens=16)
    sequences = [rig.submit(TEXT[seed:150], new=150, seed=seed) for seed in range(5)]
    assert len(rig.step(100).sequences) == 5
    rig.finish()
    assert all(each.tokens[each.prompt_length :] == alone(each) for each in sequences)
    assert rig.replica.tally.preemptions == 0


def test_a_prefix_is_reused_as_far_as_every_group_still_has_what_a_query_sees():
    caches = (CacheSpec(400), CacheSpec(12, window=16))
    rig = Rig({"caches": caches, "share_prefixes": True}, max_batch_prefill_tokens=8)

    def cached_tokens(prompt):
        sequence = rig.submit(prompt, new=1)
        rig.finish()
        assert sequence.tokens[-1:] == alone(sequence)
        return sequence.cached_tokens

    assert cached_tokens(TEXT[:200]) == 0
    assert cached_tokens(TEXT[:210]) == 200  # the next turn of a chat
    assert cached_tokens(TEXT[:100]) == 0  # the window's blocks there have been used again
