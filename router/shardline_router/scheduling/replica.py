"""The sequences that hold a place on one replica, and which of them hold its cache."""

from bisect import bisect_left, insort
from collections import deque
from copy import copy
from dataclasses import dataclass

from shardline_router.config import Limits
from shardline_router.scheduling.adapters import AdapterSlots
from shardline_router.scheduling.budget import TokenBudget
from shardline_router.scheduling.cache.images import ImageCache
from shardline_router.scheduling.cache.kv_cache import KvCache
from shardline_router.scheduling.cache.manager import BlockManager, CacheSpec
from shardline_router.scheduling.concat_policy import ConcatPolicy
from shardline_router.scheduling.cost import StepCost
from shardline_router.scheduling.drafts import ModelDrafter
from shardline_router.scheduling.plan import Plan
from shardline_router.scheduling.queue import by_rank
from shardline_router.scheduling.sequence import PREEMPTED, PREFILLING, Sequence
from shardline_router.scheduling.timeline import Stage

SMALLEST_PREFILL = 16  # tokens; a step this small that runs out of memory is a plain crash
FIRST_VERSION = object()


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """What a replica's shards can hold and do. Each cache group must hold the longest sequence."""

    block_count: int  # the size of the cache; a cache group with a window may have fewer
    block_size: int
    caches: tuple[CacheSpec, ...] = ()
    states: int = 0  # of a model with recurrent layers
    steps_in_flight: int = 1
    whole_steps: bool = False  # plan ahead only while every member would decode in that step
    share_prefixes: bool = False
    speculate: int = 0
    cost: StepCost = StepCost()  # noqa: RUF009 (frozen)


@dataclass(eq=False)
class Tally:
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_drafts: int = 0
    encoded_image_tokens: int = 0


class Replica:
    """A `Workload` of sequences."""

    def __init__(self, limits: Limits) -> None:
        self.slots = self.places = limits.places  # the shards are sized for `slots`
        self.prefill_budget = TokenBudget(limits.max_batch_prefill_tokens)
        self.policy = ConcatPolicy(limits.waiting_served_ratio, limits.max_waiting_tokens)
        self.adapters = AdapterSlots(limits.max_loras or 0)
        self.images = ImageCache(limits.image_cache_tokens)
        self.version: object = FIRST_VERSION  # of its weights
        self.twin: Replica | None = None  # while one replaces the other, they share their places
        self.is_retiring = False  # it takes no newcomers
        self.up = False
        self.is_set_aside = False  # down, and not expected back soon
        self.capacity = Capacity(block_count=0, block_size=1)
        self.cache = KvCache([], 1, share_prefixes=False)
        self.members: list[Sequence] = []  # most urgent first
        self.preempted: list[Sequence] = []  # likewise
        self.in_flight: deque[Plan] = deque()
        self.tally = Tally()
        self._free_slots: list[int] = []  # given back; with the members', they are 0 to some n
        self._suspects: list[Sequence] = []

    def __contains__(self, sequence: Sequence) -> bool:
        index = bisect_left(self.members, sequence.rank, key=by_rank)
        return self.members[index : index + 1] == [sequence]

    @property
    def free_places(self) -> int:
        free = self.places - len(self.members) - (len(self.twin.members) if self.twin else 0)
        return free if free > 0 else 0  # a reload may have lowered the limit

    @property
    def blocks(self) -> int:
        """What it adds to the size of the model's cache."""
        return 0 if self.is_set_aside else self.capacity.block_count

    def successor(self, limits: Limits, version: object) -> "Replica":
        """Of the same sizes, to take its place with other weights."""
        new = Replica(limits)
        new.slots, new.capacity, new.tally = self.slots, self.capacity, self.tally
        new.prefill_budget, new.version = copy(self.prefill_budget), version
        return new

    def set_limits(self, limits: Limits) -> None:
        assert limits.places <= self.slots
        self.places = limits.places
        self.policy.ratio = limits.waiting_served_ratio
        self.policy.patience = limits.max_waiting_tokens

    def open(self, capacity: Capacity) -> None:
        """New shards are ready, with an empty cache."""
        size, step = capacity.block_size, self.prefill_budget.limit
        managers = [BlockManager(spec, size, step) for spec in capacity.caches]
        self.up, self.is_set_aside, self.capacity = True, False, capacity
        self.cache = KvCache(managers, size, capacity.share_prefixes, capacity.states)
        self.adapters.forget_loads()
        self.images = ImageCache(self.images.size)

    def running(self) -> set[Sequence]:
        return {sequence for plan in self.in_flight for sequence in plan.sequences}

    def shrink(self) -> bool:
        tokens = max((plan.prefill_tokens for plan in self.in_flight), default=0)
        # A span may have been sent whole though the budget was already smaller.
        if shrinks := SMALLEST_PREFILL < tokens <= self.prefill_budget.tokens:
            self.prefill_budget.fail(max(tokens, 2 * SMALLEST_PREFILL))
        return shrinks

    def close(self, now: float) -> list[Sequence]:
        """The shards are gone. Members keep their places, and will be computed afresh."""
        self.up = False
        self.in_flight.clear()
        self.prefill_budget.retreat()
        self.preempted = []
        self._suspects = [sequence for sequence in self.members if sequence.suspect]
        for sequence in self.members:
            self._preempt(sequence, Stage.RESTART, now)
            sequence.chunks_in_flight = sequence.scheduled = sequence.drafted = 0
        return self.members

    def set_aside(self) -> None:
        """After `close`. Its suspects may move too, and one more crash makes them so again."""
        self.is_set_aside = True
        for sequence in self._suspects:
            sequence.suspect = False
        self._suspects = []

    def obstacle(self, newcomers: list[Sequence]) -> Stage | None:
        """What would stop these from all being placed now."""
        if self.is_retiring or any(each.version is not self.version for each in newcomers):
            return Stage.QUEUE_PAUSED
        if not self.up or self._suspects:
            return Stage.QUEUE_RESTART
        if len(newcomers) > self.free_places:
            return Stage.QUEUE_BATCH_SIZE
        if not self.cache.has_states_for(len(newcomers)):
            return Stage.QUEUE_STATE_MEMORY
        if self.preempted or not self.cache.has_room(newcomers):
            return Stage.QUEUE_KV_MEMORY
        if self.adapters.pool.count and not self.adapters.has_room(newcomers):
            return Stage.QUEUE_ADAPTER
        return None

    def place(self, sequence: Sequence) -> None:
        """Needs there to be no obstacle."""
        sequence.slot = self._free_slots.pop() if self._free_slots else len(self.members)
        insort(self.members, sequence, key=by_rank)
        self.adapters.attach(sequence)
        self._attach(sequence)

    def remove(self, sequence: Sequence) -> None:
        del self.members[bisect_left(self.members, sequence.rank, key=by_rank)]
        if sequence.status is PREEMPTED:
            self.preempted.remove(sequence)
        if sequence in self._suspects:
            self._suspects.remove(sequence)
        self.cache.detach(sequence)
        self.adapters.detach(sequence)
        self._free_slots.append(sequence.slot)

    def cancel(self, waiter: Sequence, now: float) -> None:
        self.remove(waiter)
        waiter.end(now)

    def make_room(self, sequence: Sequence, now: float) -> bool:
        """For its next chunk, by preempting the least urgent. False if that is itself."""
        while not self.cache.grow(sequence, sequence.least_end):
            victim = next(each for each in reversed(self.members) if each.status is not PREEMPTED)
            self._preempt(victim, Stage.PREEMPTED, now)
            self.tally.preemptions += 1
            if victim is sequence:
                return False
        return True

    def resume(self) -> None:
        """Give blocks back to preempted sequences, in order, as far as they go."""
        for sequence in self._suspects[:1] or list(self.preempted):
            # A chunk in flight may yet add to its tokens.
            if sequence.status is not PREEMPTED or sequence.chunks_in_flight:
                return
            if not self.cache.has_room([sequence]):
                return
            self.preempted.remove(sequence)
            self._attach(sequence)

    def isolate_suspect(self, now: float) -> None:
        """Suspects run one at a time. One that is cleared waits for the rest to be tried."""
        if self._suspects and not self._suspects[0].suspect:
            cleared = self._suspects.pop(0)
            if self._suspects:
                self._preempt(cleared, Stage.RESTART, now)

    def _attach(self, sequence: Sequence) -> None:
        self.cache.attach(sequence, self.cache.hit(sequence))
        sequence.status = PREFILLING
        if self.capacity.cost.draft:
            sequence.drafter = ModelDrafter(self._best_draft_count)

    def _best_draft_count(self, acceptance: float, context: int) -> int:
        cost, most = self.capacity.cost, self.capacity.speculate
        return cost.best_draft_count(acceptance, len(self.members), context, most)

    def _preempt(self, sequence: Sequence, stage: Stage, now: float) -> None:
        self.cache.detach(sequence)
        sequence.status = PREEMPTED
        sequence.timeline.enter(stage, now)
        insort(self.preempted, sequence, key=by_rank)
