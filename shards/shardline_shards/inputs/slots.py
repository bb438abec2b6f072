"""The tokens and block tables of the sequence in each slot.

They live on the host, where only the pages in use cost memory. The one thing that the host may not
know is what the step before sampled, while the device is still at it. Such a token is written as
-1 - i, for the i-th sample of that step, and is filled in on the device after each upload.
"""

import math
import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_proto import shard_pb2
from shardline_shards.hardware.base import Array, Mark
from shardline_shards.inputs.chunks import Chunks, Points, integers
from shardline_shards.inputs.images import saved_positions

_MAP_NORESERVE = 0x4000  # Linux's; the mmap module has it from Python 3.13

Upload = Callable[[Array], Tensor]


class Sampled(NamedTuple):
    """The tokens that follow `points`."""

    points: Points
    on_device: Tensor
    on_host: Array  # valid once the device reaches `copied`
    copied: Mark


class Slots:
    def __init__(
        self, upload: Upload, count: int, max_tokens: int, block_size: int, cache_groups: int
    ) -> None:
        self.block_size = block_size
        # [cache groups, slots, columns]
        self.block_tables = _lazy_table(cache_groups, count, max_tokens // block_size + 1)
        self.adapters = np.full(count, -1, np.int32)  # the slot of each sequence's adapter
        self.source_lengths = np.zeros(count, np.int32)
        self.images: dict[int, Sequence[shard_pb2.ImageRun]] = {}  # by slot, of those that have any
        self.saved_positions = np.zeros(count, np.int32)  # by all of a sequence's images
        self._upload = upload
        self._tokens = _lazy_table(count, max_tokens + 1)
        self._unwritten: Sampled | None = None
        self._awaited: Sampled | None = None  # whose samples the negative tokens stand for

    def begin(self, step: shard_pb2.Step, chunks: Chunks) -> None:
        """Take in what earlier steps sampled, then this step's joins, blocks and drafts."""
        self._catch_up()
        for join in step.joins:
            self._tokens[join.slot, : len(join.token_ids)] = integers(join.token_ids)
            self.adapters[join.slot] = join.adapter_slot if join.HasField("adapter_slot") else -1
            self.source_lengths[join.slot] = join.source_length
            self.saved_positions[join.slot] = sum(map(saved_positions, join.images))
            self.images.pop(join.slot, None)
            if join.images:  # copied, or they would keep the whole step and its files
                self.images[join.slot] = list(map(copy, join.images))
        if step.new_blocks:
            slots, groups, columns, blocks = integers(step.new_blocks).reshape(-1, 4).T
            self.block_tables[groups, slots, columns] = blocks
        if step.draft_ids:
            drafts = chunks.drafts()
            self._tokens[drafts.slots, drafts.positions] = integers(step.draft_ids)

    def end(self, sampled: Sampled) -> None:
        self._unwritten = sampled

    def write_after(self, points: Points, ids: Array) -> None:
        self._tokens[points.slots, points.positions + 1] = ids

    def guesses(self, chunks: Chunks) -> Array:
        _, slots, positions = chunks.drafts()
        ids: Array = self._tokens[slots, positions]
        return ids

    def tokens_at(self, slots: Array, positions: Array | slice) -> Tensor:
        """int32, on the device. Past the end of a sequence the ids are arbitrary."""
        tokens = self.upload(self._tokens[slots, positions])
        if self._awaited is None:
            return tokens
        samples = self._awaited.on_device[(-1 - tokens).clamp_(min=0).long()]
        return torch.where(tokens < 0, samples.int(), tokens)

    def upload(self, array: Array) -> Tensor:
        return self._upload(array.astype(np.int32, copy=False))

    def _catch_up(self) -> None:
        if self._awaited is not None:
            (_, slots, positions), _, ids, copied = self._awaited
            copied.synchronize()  # two steps back, so the device has work queued behind it
            found = self._tokens[slots, positions + 1]  # a join may have written here since
            self._tokens[slots, positions + 1] = np.where(found < 0, ids, found)
            self._awaited = None
        if self._unwritten is not None:
            (_, slots, positions), _, ids, copied = self._unwritten
            if not copied.query():
                self._awaited, ids = self._unwritten, -1 - np.arange(len(slots))
            self._tokens[slots, positions + 1] = ids
            self._unwritten = None


def _lazy_table(*shape: int) -> Array:
    """int32 zeros that may be larger than the machine: a page costs nothing until it is written."""
    flags = mmap.MAP_PRIVATE | (_MAP_NORESERVE if sys.platform == "linux" else 0)
    memory = mmap.mmap(-1, math.prod(shape) * 4, flags=flags)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages refuses the advice
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.int32).reshape(shape)
