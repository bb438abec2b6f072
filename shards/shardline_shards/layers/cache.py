"""A model's caches. Layers that keep the same part of a sequence share one block table."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from shardline_checkpoint.cache import CacheGroup
from shardline_shards.backends.base import AnyBackend, Attention

Shape = tuple[int, ...]


class Caches:
    def __init__(
        self,
        backend: AnyBackend,
        attentions: Iterable[Attention],
        state_shapes: Sequence[Sequence[Shape]] = (),  # of each recurrent layer
    ) -> None:
        self._backend = backend
        self._state_shapes = state_shapes
        self.states: list[list[Tensor]] = []  # [blocks, *shape] for each of those
        self.attentions: list[Attention] = []  # each with its group
        self.layers: list[Any] = []  # the backend's cache for each of those
        sizes: dict[int | None, int] = {}
        for each in attentions:
            size = (not each.borrows_cache) * each.stored_values * backend.cache_dtype.itemsize
            sizes[each.window] = sizes.get(each.window, 0) + size
            self.attentions.append(replace(each, cache_group=list(sizes).index(each.window)))
        self.groups = [CacheGroup(*each) for each in sizes.items()]
        if values := sum(prod(shape) for shapes in state_shapes for shape in shapes):
            self.groups.append(CacheGroup(None, 0, state_bytes=values * torch.float32.itemsize))

    def allocate(self, blocks: Sequence[int]) -> None:
        self.layers, self.states = [], []  # let go of the old caches before making any new one
        latest: dict[int, Any] = {}  # in each group; a layer that stores nothing reads that one
        for each in self.attentions:
            if each.stores and not each.borrows_cache:
                shape = blocks[each.cache_group], each.kv_heads, each.head_size
                latest[each.cache_group] = self._backend.cache(*shape, has_values=not each.latent)
            self.layers.append(latest[each.cache_group])
        like = torch.empty(0, dtype=torch.float32, device=self._backend.device)
        self.states = [
            [like.new_empty(blocks[-1], *shape) for shape in shapes]
            for shapes in self._state_shapes
        ]
