"""How large a cache is, from the limits and the free memory. Warm-up and the planner share it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardline_checkpoint.cache import BLOCK_SIZE, CacheGroup, CacheSizes, blocks_for
from shardline_checkpoint.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class CacheSizer:
    groups: Sequence[CacheGroup]
    max_sequences: int
    max_step_tokens: int
    max_sequence_tokens: int
    least_sequence_tokens: int
    max_cache_tokens: int  # 0 if it was not given, and so too the next
    max_states: int
    share: float  # of the free memory, that a default cache takes
    margin: int  # bytes that it leaves besides
    least_of_ranks: Callable[[list[int]], list[int]] = list

    def size(self, memory: int) -> tuple[int, list[int]]:
        """In blocks: the cache's size, and each group's. The first is 0 if none fits."""
        paged = [group for group in self.groups if not group.recurrent]
        sizes = CacheSizes(paged, self.max_sequences, self.max_step_tokens)
        state_bytes = self.groups[-1].state_bytes
        states = [self._count_states(sizes, state_bytes, memory)] if state_bytes else []
        if not self.max_cache_tokens:
            memory -= self.margin
        budget, taken = int(memory * self.share), (sum(states) + 1) * state_bytes
        memory -= taken
        by_default = sizes.largest(max(budget - taken, budget // 2), whole=True)
        fitting, by_default = self.least_of_ranks([sizes.largest(memory, whole=False), by_default])
        if fitting < 1 and states and self.max_states:
            raise SetupError(
                f"--max-recurrent-states is {self.max_states}, and at "
                f"{state_bytes / 2**20:.1f} MiB each they leave no room for keys and values."
            )
        if fitting < 1:
            return 0, []
        wanted = self.max_cache_tokens // BLOCK_SIZE if self.max_cache_tokens else by_default
        sequence = blocks_for(self.max_sequence_tokens)
        blocks = min(max(wanted, sequence), self.max_sequences * sequence)
        if self.max_cache_tokens and blocks > fitting:
            raise SetupError(
                f"--max-batch-total-tokens is {self.max_cache_tokens}, but memory has room for "
                f"a cache of {fitting * BLOCK_SIZE} tokens."
            )
        blocks = min(blocks, fitting)
        return blocks, self.least_of_ranks(sizes.counts(blocks, memory)) + states

    def _count_states(self, sizes: CacheSizes, state_bytes: int, memory: int) -> int:
        if self.max_states:
            return self.max_states
        memory -= self.margin
        fillable = self.max_sequences * blocks_for(self.max_sequence_tokens)
        asked = min(blocks_for(self.max_cache_tokens), fillable)
        possible = range(asked or blocks_for(self.least_sequence_tokens), (asked or fillable) + 1)
        count = sizes.states(state_bytes, possible, int(memory * self.share), memory)
        return self.least_of_ranks([count])[0]
