"""How many blocks each cache group gets. Every group also has a spare one, for padding."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

BLOCK_SIZE = 16  # tokens
_SIZES = range(1, 2**31 // BLOCK_SIZE)  # in blocks; a place in the cache is an int32
# By default, at most. A running sequence has one state, and leaves two or three snapshots.
_STATES_PER_SEQUENCE, _STATES_OF_FEW_SEQUENCES = 4, 64


class CacheGroup(NamedTuple):
    """Its sizes are on one rank, over its layers. A recurrent group comes after the others."""

    window: int | None
    bytes_per_token: int
    state_bytes: int = 0  # of a block of the recurrent group, which holds one state

    @property
    def recurrent(self) -> bool:
        return self.state_bytes > 0


def with_draft(own: Sequence[CacheGroup], draft: Sequence[CacheGroup]) -> tuple[CacheGroup, ...]:
    """A draft model is one more group. It keeps every token, since it may have to catch up."""
    added = CacheGroup(None, sum(group.bytes_per_token for group in draft))
    return tuple(sorted([*own, added], key=lambda group: group.recurrent))


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


@dataclass(frozen=True)
class CacheSizes:
    """A group with a window needs only what a full batch holds. More serves the prefix cache."""

    groups: Sequence[CacheGroup]  # those of keys and values
    max_sequences: int
    max_step_tokens: int

    def needed(self, window: int | None, size: int) -> int:
        """The blocks that a group needs in a cache of `size` blocks."""
        if window is None:
            return size
        held = blocks_for(window) + 2  # it may begin inside a block, and have drafts ahead of it
        return min(size, self.max_sequences * held + blocks_for(self.max_step_tokens))

    def counts(self, size: int, memory: int) -> list[int]:
        """What each group needs, and up to `size` as far as that many bytes allow."""
        least = bisect_right(_SIZES[:size], memory, key=lambda least: self._bytes(size, least))
        return [max(self.needed(group.window, size), least) for group in self.groups]

    def largest(self, memory: int, *, whole: bool) -> int:
        """The largest size that fits: if `whole`, with that many blocks in every group."""
        return bisect_right(_SIZES, memory, key=lambda size: self._bytes(size, size * whole))

    def states(self, state_bytes: int, sizes: range, budget: int, memory: int) -> int:
        """How many states to keep by default, beside a cache whose size may be any of `sizes`.

        They get half of the budget, or what the largest cache leaves of it. But the smallest cache
        must still fit in `memory`.
        """
        share = max(budget // 2, budget - self._bytes(sizes[-1], sizes[-1]))
        fitting = min(share, memory - self._bytes(sizes[0], 0)) // state_bytes - 1
        useful = max(_STATES_PER_SEQUENCE * self.max_sequences, _STATES_OF_FEW_SEQUENCES)
        return max(min(fitting, useful), 1)

    def _bytes(self, size: int, least: int) -> int:
        return BLOCK_SIZE * sum(
            group.bytes_per_token * (max(self.needed(group.window, size), least) + 1)
            for group in self.groups
        )
