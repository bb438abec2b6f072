"""Gives sequences their blocks in every cache group, and shares the full ones by prefix.

Shards run steps in order. So a block may be handed on while a step in flight still uses it, and
may be shared as soon as the step that fills it is planned.
"""

from array import array
from functools import partial
from hashlib import sha256

from shardline_router.request import Request
from shardline_router.scheduling.cache.manager import BlockManager, BlockTable
from shardline_router.scheduling.cache.states import StateManager
from shardline_router.scheduling.plan import Plan
from shardline_router.scheduling.sequence import Allocation, Sequence


class KvCache:
    def __init__(
        self, managers: list[BlockManager], block_size: int, share_prefixes: bool, states: int = 0
    ) -> None:
        self.managers = managers
        self.states = StateManager(states, block_size, share_prefixes) if states else None
        self._resets = 0
        self.block_size = block_size
        self._share_prefixes = share_prefixes

    @property
    def blocks_in_use(self) -> int:
        """In the group that has most."""
        return max((manager.pool.in_use for manager in self.managers), default=0)

    @property
    def usage(self) -> float:
        """The share in use, of the fullest group."""
        return max((each.pool.in_use / each.pool.count for each in self.managers), default=0)

    def has_states_for(self, count: int) -> bool:
        return self.states is None or count <= self.states.pool.available

    def has_room(self, sequences: list[Sequence]) -> bool:
        """Whether all can be attached. Their prefixes are looked up only if that could matter."""
        if not self.has_states_for(len(sequences)):
            return False
        unshared = sum([-(-len(each.tokens) // self.block_size) for each in sequences])
        if all(unshared <= manager.pool.available for manager in self.managers):
            return True
        asks = [(partial(self.key, s), self.hit(s), len(s.tokens)) for s in sequences]
        for manager in self.managers:
            taken, for_chunks = zip(*(manager.demand(*ask) for ask in asks), strict=True)
            if sum(taken) + max(for_chunks) > manager.pool.available:
                return False
        return True

    def hit(self, sequence: Sequence, with_states: bool = True) -> int:
        """The leading blocks that no group needs to compute."""
        if not self.serves(sequence):
            return 0
        # The last token is always computed, since its logits are needed.
        limit, keys = (len(sequence.tokens) - 1) // self.block_size, partial(self.key, sequence)
        groups: list[BlockManager | StateManager] = [*self.managers]
        groups += [self.states] if self.states and with_states else []
        while True:
            hits = {limit := group.longest_hit(keys, limit) for group in groups}
            if len(hits) == 1:
                return limit

    def attach(self, sequence: Sequence, hit: int) -> None:
        """Give a sequence without blocks those that it starts with, cached ones first."""
        keys, length = partial(self.key, sequence), len(sequence.tokens)
        tables = [manager.share(keys, hit) for manager in self.managers]
        sequence.allocation = allocation = Allocation(tables, resets=self._resets, published=hit)
        if self.states:
            fork = self.hit(sequence, with_states=False)
            allocation.states = self.states.attach(keys, hit, fork, length)
        sequence.planned = hit * self.block_size
        for group, (manager, table) in enumerate(self._held(sequence)):
            allocation.unsent += [(group, *each) for each in enumerate(table.blocks, table.first)]
            self._extend(allocation, group, manager.attached_end(hit, length))

    def reattach(self, sequence: Sequence) -> None:
        """Before its first chunk, pick up what its neighbours have planned since `attach`."""
        if sequence.allocation.resets != self._resets:
            return  # the blocks that it shares could not be found again
        earlier_hit = sequence.allocation.published
        self.detach(sequence)
        self.attach(sequence, self.hit(sequence) if self.has_room([sequence]) else earlier_hit)

    def route_states(self, plan: Plan, chunk: int, length: int, drafts: int = 0) -> None:
        """Call this in the chunks' order. The chunk has `length` tokens before its drafts."""
        if not self.states:
            return
        table, start = plan.sequences[chunk].allocation.states, plan.starts[chunk]
        assert table
        self.states.trim(table, start)
        read, writes = self.states.route(table, start, start + length, drafts)
        plan.state_reads.append(read)
        for end, block in writes.items():
            plan.state_writes += (chunk, end - 1, block)

    def publish_states(self, sequence: Sequence) -> None:
        """Not while a step is being planned: none of its chunks may read what another writes."""
        if self.states and (table := sequence.allocation.states):
            known = min(sequence.planned, len(sequence.tokens))
            self.states.publish(table, partial(self.key, sequence), known)

    def awaits_snapshot(self, sequence: Sequence, plan: Plan) -> bool:
        """Whether the step leaves a state that it could start from in the next."""
        for other in (
            plan.sequences[plan.decodes :] if self.states and self.serves(sequence) else ()
        ):
            for length in other.allocation.states.unpublished if other.allocation.states else ():
                column = length // self.block_size - 1
                is_useful = sequence.planned < length < len(sequence.tokens)
                if is_useful and self.key(sequence, column) == self.key(other, column):
                    return True
        return False

    def reach(self, sequence: Sequence) -> int:
        """The most positions that `grow` can cover."""
        ends = (table.end + manager.pool.available for manager, table in self._held(sequence))
        return min(ends) * self.block_size

    def grow(self, sequence: Sequence, positions: int) -> bool:
        """Cover that many positions, or take nothing and return False."""
        if positions <= sequence.allocation.covered:
            return True
        self.trim(sequence)
        if positions > self.reach(sequence):
            return False
        for group, manager in enumerate(self.managers):
            self._extend(sequence.allocation, group, manager.blocks_for(positions))
        return True

    def trim(self, sequence: Sequence) -> None:
        """Not while it has a chunk in the step being planned, which still reads what it passed."""
        self.publish(sequence)
        for manager, table in self._held(sequence):
            manager.trim(table, sequence.planned)

    def publish(self, sequence: Sequence) -> None:
        """Offer for sharing the blocks that are fully planned and whose tokens are all known."""
        allocation = sequence.allocation
        full = min(sequence.planned, len(sequence.tokens)) // self.block_size
        for manager, table in self._held(sequence) if self._share_prefixes else ():
            for column in range(max(allocation.published, table.first), full):
                manager.pool.publish(table.blocks[column - table.first], self.key(sequence, column))
        allocation.published = full

    def detach(self, sequence: Sequence) -> None:
        self.publish(sequence)
        for manager, table in self._held(sequence):
            for block in reversed(table.blocks):  # so that a prefix outlives its continuations
                manager.pool.release(block)
        if self.states and (states := sequence.allocation.states):
            self.publish_states(sequence)
            keys = partial(self.key, sequence)
            self.states.detach(states, keys, sequence.planned, len(sequence.tokens))
        sequence.allocation = Allocation([])
        sequence.planned = 0

    def forget_prefixes(self) -> None:
        self._resets += 1
        for manager in filter(None, (*self.managers, self.states)):
            manager.pool.forget_all()

    def serves(self, sequence: Sequence) -> bool:
        """Whether it may start from cached blocks. Scoring a prompt needs all its logits."""
        return self._share_prefixes and not sequence.scores_prompt

    def key(self, sequence: Sequence, column: int) -> bytes:
        """A digest of the adapter, the salt, and the tokens and images up to that block's end."""
        keys = sequence.block_keys
        while len(keys) <= column:
            start = len(keys) * self.block_size
            parent = keys[-1] if keys else _root_key(sequence.request)
            tokens = array("I", sequence.tokens[start : start + self.block_size])
            block = range(start, start + self.block_size)
            pixels = b"".join(run.key for run in sequence.images if run.places.start in block)
            keys.append(sha256(b"block" + parent + tokens.tobytes() + pixels).digest())
        return keys[column]

    def _held(self, sequence: Sequence) -> "zip[tuple[BlockManager, BlockTable]]":
        return zip(self.managers, sequence.allocation.tables, strict=False)  # or it has none

    def _extend(self, allocation: Allocation, group: int, end: int) -> None:
        table = allocation.tables[group]
        for column in range(table.end, end):
            table.blocks.append(self.managers[group].pool.allocate())
            allocation.unsent.append((group, column, table.blocks[-1]))
        allocation.covered = min(each.end for each in allocation.tables) * self.block_size


def _root_key(request: Request) -> bytes:
    start = b"adapter" + request.adapter.digest if request.adapter else b"salt"
    return sha256(start + request.cache_salt.encode(errors="surrogatepass")).digest()
