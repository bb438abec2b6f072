"""Which adapters one replica holds, each in a slot.

An adapter keeps its slot while any sequence with a place uses it, and after that until the slot is
needed. Shards run steps in order, so a slot may be handed on while a step in flight still reads it.
"""

from shardline_router.scheduling.cache.blocks import BlockPool
from shardline_router.scheduling.plan import Plan
from shardline_router.scheduling.sequence import Sequence


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self.pool = BlockPool(count)  # keyed by digest
        self._sent: dict[int, bytes] = {}  # what the shards have in each slot

    def holds(self, sequence: Sequence) -> bool:
        adapter = sequence.request.adapter
        return adapter is not None and self.pool.find(adapter.digest) is not None

    def has_room(self, sequences: list[Sequence]) -> bool:
        digests = {adapter.digest for each in sequences if (adapter := each.request.adapter)}
        slots = map(self.pool.find, digests)
        taken = sum(slot is None or not self.pool.is_in_use(slot) for slot in slots)
        return taken <= self.pool.available

    def attach(self, sequence: Sequence) -> None:
        """Needs there to be room."""
        if (adapter := sequence.request.adapter) is None:
            return
        if (slot := self.pool.find(adapter.digest)) is None:
            self.pool.publish(slot := self.pool.allocate(), adapter.digest)
        else:
            self.pool.share(slot)
        sequence.adapter_slot = slot

    def detach(self, sequence: Sequence) -> None:
        if sequence.adapter_slot is not None:
            self.pool.release(sequence.adapter_slot)
            sequence.adapter_slot = None

    def forget_loads(self) -> None:
        """New shards hold nothing. Sequences keep their slots, which are filled again."""
        self._sent.clear()

    def plan_loads(self, plan: Plan) -> None:
        """Send an adapter with the first step that needs it."""
        for join in plan.joins:
            slot, adapter = join.adapter_slot, join.sequence.request.adapter
            if adapter and slot is not None and self._sent.get(slot) != adapter.digest:
                self._sent[slot] = adapter.digest
                plan.adapter_loads[slot] = adapter
