"""The blocks of one cache group: the layers that keep the same part of a sequence."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import NamedTuple

from shardline_router.scheduling.cache.blocks import BlockPool

Keys = Callable[[int], bytes]  # the prefix cache's key for each full block of a sequence


class CacheSpec(NamedTuple):
    """As the shards report it."""

    block_count: int
    window: int | None = None  # a query sees this many keys at most


@dataclass(slots=True)
class BlockTable:
    """The blocks that a sequence holds in one cache group: those of columns `first` to `end`."""

    first: int
    blocks: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


class BlockManager:
    """A sequence holds the blocks that its next query can see, and those ahead of it.

    With no window that is all of them, and a prompt gets its blocks at once. With one, a long
    prompt gets them chunk by chunk, and any sequence gives back what its window has passed.
    """

    def __init__(self, spec: CacheSpec, block_size: int, step_tokens: int) -> None:
        self.pool = BlockPool(spec.block_count)
        self._window = spec.window
        self._block_size = block_size
        self._step_blocks = self.blocks_for(step_tokens)

    def blocks_for(self, positions: int) -> int:
        return -(-positions // self._block_size)

    def longest_hit(self, keys: Keys, limit: int) -> int:
        """The most leading blocks, up to `limit`, after which it has all that a query can see."""
        hit = cached_since = 0
        for column in range(limit):
            if self.pool.find(keys(column)) is None:
                cached_since = column + 1
                if cached_since > self._first_column(limit):
                    break
            if cached_since <= self._first_column(column + 1):
                hit = column + 1
        return hit

    def demand(self, keys: Keys, hit: int, length: int) -> tuple[int, int]:
        """The most blocks that `attach` takes, and how many more the prompt's chunks need."""
        # An idle block may be evicted first, which would cut off all that follow it.
        shared = list(takewhile(self.pool.is_in_use, self._cached(keys, hit)))
        end = self.attached_end(hit, length)
        taken = end - self._first_column(hit) - len(shared)
        return taken, min(self.blocks_for(length) - end, self._step_blocks)

    def fit_when_idle(self, lengths: list[int]) -> int:
        """How many of these prompts, in order, can be attached if nothing else is."""
        totals = accumulate(self.attached_end(0, length) for length in lengths)
        return sum(total <= self.pool.count for total in totals)

    def attached_end(self, hit: int, length: int) -> int:
        """The column up to which a sequence gets blocks when it joins."""
        if self._window is None:
            return self.blocks_for(length)
        held = self.blocks_for(self._window - 1) + 1
        return min(self.blocks_for(length), self._first_column(hit) + held)

    def share(self, keys: Keys, hit: int) -> BlockTable:
        table = BlockTable(self._first_column(hit), self._cached(keys, hit))
        for block in table.blocks:
            self.pool.share(block)
        return table

    def trim(self, table: BlockTable, position: int) -> None:
        """Give back the blocks that no query from `position` on can see."""
        passed = self._first_visible(position) // self._block_size - table.first
        for block in table.blocks[:passed]:
            self.pool.release(block)
        del table.blocks[:passed]
        table.first += passed

    def _cached(self, keys: Keys, hit: int) -> list[int]:
        found = (self.pool.find(keys(column)) for column in range(self._first_column(hit), hit))
        return [block for block in found if block is not None]

    def _first_column(self, column: int) -> int:
        """The first that a query at the start of `column` can see."""
        return self._first_visible(column * self._block_size) // self._block_size

    def _first_visible(self, position: int) -> int:
        return 0 if self._window is None else max(position + 1 - self._window, 0)
