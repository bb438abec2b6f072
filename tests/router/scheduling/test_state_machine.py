"""Drives the scheduler through random histories, against shards that check every cache read."""

from itertools import cycle

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from shardline_checkpoint.adapters.adapter import Adapter
from shardline_router.errors import InvalidRequest, Overloaded
from shardline_router.scheduling.cache.manager import CacheSpec
from shardline_router.scheduling.cost import StepCost
from shardline_router.scheduling.recovery import Recovery
from shardline_router.scheduling.replica import FIRST_VERSION
from shardline_router.scheduling.sequence import Status
from shardline_router.scheduling.steps import record
from tests.router.scheduling.pretend import Rig, account, alone, mask_after, sequence

LONGEST_PROMPT, LONGEST_OUTPUT = 12, 12
STEMS = ([0, 1, 2, 3] * 3, [0, 1, 2, 3, 3, 3, 3, 3, 1, 1, 1, 1], [2] * 12)
ADAPTERS = [Adapter(bytes([number]) * 32) for number in range(3)]
KEYS = [account("a"), account("b", weight=3)]

requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda stem, length, tail: stem[:length] + tail,
            st.sampled_from(STEMS),
            st.integers(1, LONGEST_PROMPT - 2),
            st.lists(st.integers(0, 3), max_size=2),
        ),
        "new": st.sampled_from([LONGEST_OUTPUT, 1, 2, 7]),
        "pictures": st.sampled_from(["", "ab", "", "b", "aa", "cb"]),
        "ends": st.booleans(),
        "priority": st.sampled_from([0, 0, -1, 2]),
        "cache_salt": st.sampled_from(["", "", "other"]),
        "score_prompt": st.sampled_from([False, False, True]),
        "grammar": st.sampled_from([None, None, None, "some"]),
    }
)


class History(RuleBasedStateMachine):
    def __init__(self, depth, seen):
        super().__init__()
        self.depth = depth
        self.seen = seen
        self.rig = None

    @initialize(
        replicas=st.sampled_from([1, 1, 2]),
        block_size=st.sampled_from([2, 4]),
        spare_blocks=st.sampled_from([0, 2, 40]),
        windows=st.sampled_from([[None], [3], [None, 5], [1, 6, None]]),
        share_prefixes=st.booleans(),
        speculate=st.sampled_from([0, 3]),
        token_seconds=st.sampled_from([0.0, 0.3]),
        draft=st.sampled_from([None, None, StepCost(0.01)]),
        whole_steps=st.booleans(),
        max_batch_size=st.sampled_from([3, 1, None]),
        max_queued_requests=st.sampled_from([None, 0, 3]),
        max_concurrent_requests=st.sampled_from([9, 4]),
        max_batch_prefill_tokens=st.sampled_from([64, 1, 5]),
        waiting_served_ratio=st.sampled_from([0.0, 1.2]),
        max_waiting_tokens=st.sampled_from([3, 20]),
        max_loras=st.sampled_from([1, 2]),
        image_cache_tokens=st.sampled_from([3, 7]),
        spans=st.booleans(),
        keyed=st.booleans(),
        states=st.sampled_from([0, 0, 2, 5, 30]),
        adapters=st.sampled_from([[None], [*ADAPTERS, None]]),
        max_queue_delay=st.sampled_from([0.0, 2.0]),
    )
    def start(self, replicas, block_size, spare_blocks, windows, token_seconds, keyed, **options):
        self.adapters = cycle(options.pop("adapters"))
        draft = options.pop("draft")
        self.spans = options.pop("spans") and options["max_batch_prefill_tokens"] >= 3
        self.keys = KEYS if keyed else [None, None]
        whole = (LONGEST_PROMPT + LONGEST_OUTPUT) // block_size
        step = options["max_batch_prefill_tokens"]
        least = [(w + step) // block_size + 3 if w else whole for w in windows]  # for one sequence
        sizes = [min(blocks, whole) + spare_blocks for blocks in least]
        capacity = {
            "block_size": block_size,
            "block_count": whole + spare_blocks,
            "caches": tuple(map(CacheSpec, sizes, windows)),
            "states": options.pop("states"),
            "steps_in_flight": self.depth,
            "whole_steps": options.pop("whole_steps"),
            "share_prefixes": options.pop("share_prefixes"),
            "speculate": options.pop("speculate"),
            "cost": StepCost(token_seconds, token_seconds / 2, token_seconds / 20, 0, draft),
        }
        self.rig = Rig(capacity, replicas, **options)
        self.scheduler = self.rig.scheduler
        self.recovery = Recovery(max_restarts=10**6)
        self.outputs = {}  # every sequence accepted -> the tokens handed out for it
        self.endings = {}

    def end(self, each, how):
        assert each not in self.endings
        self.endings[each] = how
        self.seen.add(how)

    def replica(self, index):
        return self.scheduler.replicas[index % len(self.scheduler.replicas)]

    @rule(request=requests, count=st.integers(1, 4), caller=st.integers(0, 1))
    def submit(self, request, count, caller):
        key, now, request = self.keys[caller], self.rig.now, request | {"spans": self.spans}
        sequences = [
            sequence(seed=seed, now=now, key=key, adapter=next(self.adapters), **request)
            for seed in range(count)
        ]
        before = self.scheduler.concurrent + self.scheduler.standby
        try:
            self.scheduler.reserve(count, key)
            self.scheduler.unreserve(count, key)
            self.scheduler.submit(sequences, self.rig.now)
        except (Overloaded, InvalidRequest):
            self.seen.add("refused")
            assert self.scheduler.concurrent + self.scheduler.standby == before
        else:
            self.outputs |= {each: [] for each in sequences}

    @precondition(lambda self: self.outputs)
    @rule(index=st.integers(0, 100))
    def cancel(self, index):
        each = list(self.outputs)[index % len(self.outputs)]
        self.scheduler.cancel(each, self.rig.now)
        if each not in self.endings:
            self.end(each, "cancelled")

    @rule()
    def compute_masks(self):
        for each in self.outputs:
            if each.request.grammar:
                each.mask = mask_after(each.tokens)

    @rule(index=st.integers(0, 1))
    def send_steps(self, index):
        limits, replica = self.scheduler.limits, self.replica(index)
        while plan := self.scheduler.plan(replica, self.rig.now):
            assert len(replica.in_flight) <= self.depth
            assert len(plan.slots) <= (limits.max_batch_size or limits.max_concurrent_requests)
            assert all(each.version is replica.version for each in plan.sequences)
            assert max(plan.slots) < limits.places
            chunks = zip(plan.sequences, plan.starts, plan.lengths, strict=True)
            prompts = [max(min(s.prompt_length - start, length), 0) for s, start, length in chunks]
            assert sum(prompts) <= plan.prefill_tokens <= limits.max_batch_prefill_tokens
            rest = len(plan.slots) * (1 + replica.capacity.speculate)
            assert sum(plan.lengths) <= limits.max_batch_prefill_tokens + rest
            self.seen.add(f"{len(replica.in_flight)} in flight")

    @rule(index=st.integers(0, 1), failing_chunk=st.sampled_from([None] * 3 + [0]))
    def finish_step(self, index, failing_chunk=None):
        replica = self.replica(index)
        if not replica.in_flight:
            return
        plan = replica.in_flight[0]
        result = self.rig.shards[replica].run(plan, failing_chunk)
        if failing_chunk == 0 and plan.sample_counts[0] and not plan.sequences[0].ended:
            self.end(plan.sequences[0], "failed")
        self.rig.now += 1
        for each, _, offset, _, finish_reason in record(replica, *result, self.rig.now):
            assert each not in self.endings
            assert each.timeline.stage == "decode" or each.status is not Status.DECODING
            self.outputs[each].append(result[1][offset])
            if finish_reason:
                self.end(each, finish_reason)

    @rule(rounds=st.integers(1, 6), failing_round=st.integers(0, 15))
    def run(self, rounds, failing_round=0):
        for round in range(rounds):
            self.rig.now += 1
            for index in range(len(self.scheduler.replicas)):
                self.finish_step(index, 0 if round == failing_round > 0 else None)
                self.compute_masks()
                self.send_steps(index)

    @rule(index=st.integers(0, 1), out_of_memory=st.booleans(), back_at_once=st.booleans())
    def crash(self, index, out_of_memory, back_at_once):
        verdict = self.recovery.judge(
            self.replica(index), self.rig.now, out_of_memory=out_of_memory
        )
        if verdict.culprit:
            self.end(verdict.culprit, "culprit")
        if back_at_once:
            self.restart()

    @rule(paused=st.sampled_from([False, False, True]))
    def pause(self, paused):
        self.scheduler.use(None if paused else FIRST_VERSION, self.rig.now)

    @rule(index=st.integers(0, 1))
    def forget_prefixes(self, index):
        self.replica(index).cache.forget_prefixes()

    @rule()
    def restart(self):
        for replica in self.scheduler.replicas:
            if not replica.up:
                self.rig.open(replica)

    @invariant()
    def limits_hold(self):
        scheduler, limits = self.scheduler, self.scheduler.limits
        assert scheduler.concurrent + scheduler.standby == len(self.outputs) - len(self.endings)
        assert scheduler.standby <= (limits.max_concurrent_requests + 4) * bool(self.keys[0])
        assert scheduler.placed <= limits.max_concurrent_requests
        self.seen.update(["standby"] * bool(scheduler.standby), [scheduler.queue.reason])
        assert scheduler.concurrent <= limits.max_concurrent_requests
        if limits.max_queued_requests is not None:
            assert scheduler.queued <= limits.max_queued_requests
        for replica in scheduler.replicas:
            assert len(replica.members) <= (limits.max_batch_size or limits.max_concurrent_requests)
            assert (
                len({each.request.adapter for each in replica.members} - {None}) <= limits.max_loras
            )
            assert sum(self.rig.shards[replica].images.values()) <= limits.image_cache_tokens
            size, running = replica.capacity.block_size, (Status.PREFILLING, Status.DECODING)
            holders = [each for each in replica.members if each.allocation.tables]
            assert holders == [each for each in replica.members if each.status in running]
            for group, (block_count, window) in enumerate(replica.capacity.caches):
                tables = [each.allocation.tables[group] for each in holders]
                held = {block for table in tables for block in table.blocks}
                assert len(held) == replica.cache.managers[group].pool.in_use <= block_count
                for table in tables if window else ():
                    assert (len(table.blocks) - 2) * size < window + replica.capacity.speculate
                    self.seen.update(["window moved"] * (table.first > 0))

    def teardown(self):
        """Left alone, every sequence ends, with the tokens that it would have had by itself."""
        if not self.rig:
            return
        self.restart()
        self.pause(False)
        for _ in range(1000):
            if len(self.endings) < len(self.outputs):
                self.run(1)
                self.limits_hold()
        assert self.endings.keys() == self.outputs.keys()
        for each, tokens in self.outputs.items():
            finished = self.endings[each] in ("length", "eos_token")
            assert tokens == (alone(each) if finished else alone(each)[: len(tokens)])
            stages = each.timeline.seconds(self.rig.now)
            assert sum(stages.values()) == pytest.approx(self.rig.now - each.submitted)
            assert min(stages.values()) >= 0
        for replica in self.scheduler.replicas:
            assert replica.cache.blocks_in_use == 0
            assert not (replica.cache.states and replica.cache.states.pool.in_use)
            self.seen.update(name for name, count in vars(replica.tally).items() if count)


@pytest.mark.parametrize("depth", [1, 2])
def test_random_histories(depth):
    seen = set()
    run_state_machine_as_test(
        lambda: History(depth, seen),
        settings=settings(
            max_examples=400,
            stateful_step_count=50,
            derandomize=True,
            database=None,
            phases=[Phase.generate],  # shrinking a history takes minutes
            report_multiple_bugs=False,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
    # The histories must have reached the hard cases, or their passing shows little.
    assert seen >= {
        *("length", "eos_token", "cancelled", "failed", "refused", f"{depth} in flight"),
        *(
            "preemptions",
            "cached_tokens",
            "accepted_drafts",
            "window moved",
            "encoded_image_tokens",
        ),
        *("standby", "queue_adapter", "queue_paused", "queue_state_memory"),
    }
