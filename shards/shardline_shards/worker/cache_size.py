"""How many blocks each cache group gets. Every group also has a spare one, for padding."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from shardline_proto import shard_pb2
from shardline_shards.layers.cache import CacheGroup

_MAX_CACHE_TOKENS = 2**31 - 1  # a place in the cache is an int32


@dataclass(frozen=True)
class CacheSizes:
    groups: Sequence[CacheGroup]
    bounds: shard_pb2.Start
    block_size: int

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def block_counts(self, size: int) -> list[int]:
        """In a cache of `size` blocks. A window gets no more than a full batch could hold."""
        counts = []
        for group in self.groups:
            most = size
            if group.window:  # which may begin inside a block, and have drafts ahead of it
                held = self.bounds.max_sequences * (self.blocks_for(group.window) + 2)
                most = held + self.blocks_for(self.bounds.max_step_tokens)
            counts.append(min(size, most))
        return counts

    def largest_in(self, memory: int) -> int:
        """The size of the largest cache that takes at most that many bytes."""
        sizes = range(1, _MAX_CACHE_TOKENS // self.block_size)
        return bisect_right(sizes, memory, key=self._bytes)

    def _bytes(self, size: int) -> int:
        pairs = zip(self.groups, self.block_counts(size), strict=True)
        return sum(group.bytes_per_token * (count + 1) for group, count in pairs) * self.block_size
