"""The sequences that hold a place on one replica, and the steps that advance them."""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass

from shardline_router.config import Limits
from shardline_router.scheduling.cache.kv_cache import KvCache
from shardline_router.scheduling.concat_policy import ConcatPolicy
from shardline_router.scheduling.cost import StepCost
from shardline_router.scheduling.plan import Plan, Sampled
from shardline_router.scheduling.queue import by_rank
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.timeline import Stage


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """What a replica's shards can hold and do. The blocks must cover the longest sequence."""

    block_count: int
    block_size: int
    steps_in_flight: int = 1
    whole_steps: bool = False  # plan ahead only while every member would decode in that step
    share_prefixes: bool = False
    speculate: int = 0
    cost: StepCost = StepCost()  # noqa: RUF009 (frozen)


@dataclass
class Tally:
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_drafts: int = 0


class Replica:
    def __init__(self, limits: Limits) -> None:
        self.places = limits.places
        self.prefill_tokens = limits.max_batch_prefill_tokens  # lowered if memory runs out
        self.policy = ConcatPolicy(limits.waiting_served_ratio, limits.max_waiting_tokens)
        self.up = False
        self.capacity = Capacity(block_count=0, block_size=1)
        self.cache = KvCache(0, 1, share_prefixes=False)
        self.members: list[Sequence] = []  # most urgent first
        self.in_flight: deque[Plan] = deque()
        self.tally = Tally()
        self._free_slots: list[int] = []  # given back; with the members', they are 0 to some n
        self._preempted: list[Sequence] = []  # most urgent first
        self._suspects: list[Sequence] = []

    def __contains__(self, sequence: Sequence) -> bool:
        index = bisect_left(self.members, sequence.rank, key=by_rank)
        return self.members[index : index + 1] == [sequence]

    @property
    def free_places(self) -> int:
        return self.places - len(self.members)

    def takes_a_step(self, waiting: int) -> bool:
        if not self.up or len(self.in_flight) == self.capacity.steps_in_flight:
            return False
        if not (self.in_flight and self.capacity.whole_steps):
            return True
        if self.in_flight[-1].prefill_tokens or self._preempted or (waiting and self.free_places):
            return False
        speculating = self._speculating
        return all(each.can_decode(speculating) for each in self.members)

    @property
    def _speculating(self) -> bool:
        capacity = self.capacity
        return capacity.speculate > 0 and capacity.cost.drafts_are_cheap(len(self.members))

    def open(self, capacity: Capacity) -> None:
        """New shards are ready, with an empty cache."""
        self.up = True
        self.capacity = capacity
        self.cache = KvCache(capacity.block_count, capacity.block_size, capacity.share_prefixes)

    def close(self, now: float) -> None:
        """The shards are gone. Members keep their places, and will be computed afresh."""
        self.up = False
        self.in_flight.clear()
        self._preempted = []
        self._suspects = [sequence for sequence in self.members if sequence.suspect]
        for sequence in self.members:
            self._interrupt(sequence, Stage.RESTART, now)
            sequence.rows_in_flight = sequence.scheduled = sequence.drafted = 0

    def obstacle(self, newcomers: list[Sequence]) -> Stage | None:
        """What would stop these from all being placed now."""
        if not self.up or self._suspects:
            return Stage.QUEUE_RESTART
        if len(newcomers) > self.free_places:
            return Stage.QUEUE_BATCH_SIZE
        if self._preempted or not self.cache.has_room(newcomers):
            return Stage.QUEUE_KV_MEMORY
        return None

    def place(self, sequence: Sequence) -> None:
        """Needs there to be no obstacle."""
        sequence.slot = self._free_slots.pop() if self._free_slots else len(self.members)
        insort(self.members, sequence, key=by_rank)
        self.cache.attach(sequence)

    def remove(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        del self.members[bisect_left(self.members, sequence.rank, key=by_rank)]
        if not sequence.blocks:
            self._preempted.remove(sequence)
        if sequence in self._suspects:
            self._suspects.remove(sequence)
        self.cache.detach(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = None

    def plan_decodes(self, plan: Plan, now: float) -> None:
        """One token for each decoding sequence, with drafts where they are cheap."""
        self._isolate_suspect(now)
        capacity, speculating = self.capacity, self._speculating
        for sequence in self.members:
            if not sequence.can_decode(speculating):
                continue
            if sequence.scheduled and sequence.planned + 1 == sequence.max_length:
                continue  # the last of all is on its way
            needs_block = sequence.planned == len(sequence.blocks) * capacity.block_size
            if needs_block and not self._grow_by_preempting(sequence, now):
                continue
            drafts = self._draft(sequence) if speculating else []
            plan.add_row(sequence, 1 + len(drafts), samples=1 + len(drafts))
            plan.draft_ids += drafts
            sequence.drafted = len(drafts)
            self._advance(sequence, 1, samples=True)
        plan.decoding_rows = len(plan.sequences)

    def resume(self) -> None:
        """Give blocks back to preempted sequences, in order, as far as they go."""
        for sequence in self._suspects[:1] or list(self._preempted):
            if sequence.blocks or sequence.rows_in_flight:  # a row may yet add to its tokens
                return
            if not self.cache.has_room([sequence]):
                return
            self._preempted.remove(sequence)
            self.cache.attach(sequence)

    def plan_prefills(self, plan: Plan, now: float) -> None:
        """Chunks of prompts, most urgent first, within the budgets of tokens and of time."""
        prefilling = [each for each in self.members if not each.decoding and each.blocks]
        if not prefilling:
            return
        cost = self.capacity.cost
        contexts = [each.planned for each in self.members if each.decoding]
        seconds = cost.prefill_allowance(len(contexts), sum(contexts))
        for sequence in prefilling:
            if sequence.awaits_mask:
                continue
            if not sequence.blocks_sent:
                self.cache.reattach(sequence)
            remaining = len(sequence.tokens) - sequence.planned
            limit = min(remaining, self.prefill_tokens - plan.prefill_tokens)
            length = cost.longest_row(sequence.planned, seconds, limit)
            if not length and plan.prefill_tokens:
                return
            length = max(length, 1)
            seconds -= cost.of_row(sequence.planned, length)
            self._count_prompt(sequence)
            if sequence.timeline.stage is Stage.PREFILL_WAIT:
                sequence.timeline.enter(Stage.PREFILL, now)
            plan.add_row(sequence, length, samples=int(length == remaining))
            plan.prefill_tokens += length
            self._advance(sequence, length, samples=length == remaining)
            if length < remaining:
                return  # those behind it may share the rest of its prompt

    def record(self, token_counts: list[int], token_ids: list[int], now: float) -> list[Sampled]:
        """Take the result of the oldest step in flight. A row that failed ends its sequence."""
        plan = self.in_flight.popleft()
        _time_prefills(plan, now)
        sampled: list[Sampled] = []
        end = 0
        for row, (sequence, count) in enumerate(zip(plan.sequences, token_counts, strict=True)):
            start, end = end, end + count
            sequence.rows_in_flight -= 1
            if sequence.ended or not plan.sample_counts[row]:
                continue
            sequence.scheduled -= 1
            if sequence.drafted and count:
                self._settle_drafts(sequence, accepted=count - 1)
            reason = None
            for offset in range(start, end):
                reason = sequence.append(token_ids[offset])
                sampled.append((sequence, row, offset, offset - start, reason))
                if reason:
                    break
            if reason or not count:
                self.remove(sequence)
                sequence.end(now)
        return sampled

    def _advance(self, sequence: Sequence, length: int, *, samples: bool) -> None:
        sequence.planned += length
        sequence.rows_in_flight += 1
        sequence.scheduled += samples
        sequence.decoding = samples
        if sequence.planned >= (sequence.published + 1) * self.capacity.block_size:
            self.cache.publish(sequence)

    def _grow_by_preempting(self, sequence: Sequence, now: float) -> bool:
        """Victims come from behind it in `members`, so none has a row in this step yet."""
        while not self.cache.grow(sequence, sequence.planned + 1):
            victim = next(each for each in reversed(self.members) if each.blocks)
            self._interrupt(victim, Stage.PREEMPTED, now)
            self.tally.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _interrupt(self, sequence: Sequence, stage: Stage, now: float) -> None:
        self.cache.detach(sequence)
        sequence.timeline.enter(stage, now)
        insort(self._preempted, sequence, key=by_rank)

    def _isolate_suspect(self, now: float) -> None:
        """Suspects run one at a time. One that is cleared waits for the rest to be tried."""
        if self._suspects and not self._suspects[0].suspect:
            cleared = self._suspects.pop(0)
            if self._suspects:
                self._interrupt(cleared, Stage.RESTART, now)

    def _draft(self, sequence: Sequence) -> list[int]:
        limit = min(self.capacity.speculate, sequence.max_length - len(sequence.tokens) - 1)
        if sequence.mask is not None or not limit:
            return []
        if sequence.scheduled:
            sequence.drafter.sit_out()
            return []
        drafts = sequence.drafter.propose(sequence.tokens, limit)
        # A guess is never worth a preemption.
        return drafts if self.cache.grow(sequence, len(sequence.tokens) + len(drafts)) else []

    def _settle_drafts(self, sequence: Sequence, accepted: int) -> None:
        sequence.drafter.learn(accepted)
        self.tally.drafted_tokens += sequence.drafted
        self.tally.accepted_drafts += accepted
        sequence.drafted = 0
        if sequence.decoding:  # and not preempted since
            sequence.planned += accepted

    def _count_prompt(self, sequence: Sequence) -> None:
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.planned
            self.tally.prompt_tokens += sequence.prompt_length
            self.tally.cached_tokens += sequence.planned


def _time_prefills(plan: Plan, now: float) -> None:
    """A step has ended. Its decoding rows change no stage: every way to decoding is a prefill."""
    for row in range(plan.decoding_rows, len(plan.sequences)):
        sequence = plan.sequences[row]
        if sequence.ended:
            continue
        if plan.sample_counts[row]:
            if sequence.decoding:  # and not preempted since
                sequence.timeline.enter(Stage.DECODE, now)
        elif sequence.timeline.stage is Stage.PREFILL and sequence.rows_in_flight == 1:
            sequence.timeline.enter(Stage.PREFILL_WAIT, now)
