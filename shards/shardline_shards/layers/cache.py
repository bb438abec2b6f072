"""A model's caches. Layers that keep the same part of a sequence share one block table."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from shardline_checkpoint.cache import CacheGroup
from shardline_shards.backends.base import AnyBackend, Attention


class Caches:
    def __init__(self, backend: AnyBackend, attentions: Iterable[Attention]) -> None:
        self._backend = backend
        self.attentions: list[Attention] = []  # each with its group
        self.layers: list[Any] = []  # the backend's cache for each of those
        sizes: dict[int | None, int] = {}
        for each in attentions:
            size = 2 * each.kv_heads * each.head_size * backend.cache_dtype.itemsize
            sizes[each.window] = sizes.get(each.window, 0) + size
            self.attentions.append(replace(each, cache_group=list(sizes).index(each.window)))
        self.groups = [CacheGroup(*each) for each in sizes.items()]

    def allocate(self, blocks: Sequence[int]) -> None:
        self.layers = []  # let go of the old caches before making any new one
        self.layers = [
            self._backend.cache(blocks[each.cache_group], each.kv_heads, each.head_size)
            for each in self.attentions
        ]
