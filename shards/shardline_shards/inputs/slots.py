"""The tokens and block table of the sequence in each slot.

They live on the host, where only the pages in use cost memory. The one thing that the host may not
know is what the step before sampled, while the device is still at it. Such a token is written as
-1 - i, for the i-th sample of that step, and is filled in on the device after each upload.
"""

import mmap
import sys
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardline_proto import shard_pb2
from shardline_shards.hardware.base import Array, Hardware, Mark
from shardline_shards.inputs.batch import Batch
from shardline_shards.inputs.chunks import Points, Rows, integers

_MAP_NORESERVE = 0x4000  # Linux's; the mmap module has it from Python 3.13


class Sampled(NamedTuple):
    """The tokens that follow `points`."""

    points: Points
    on_device: Tensor
    on_host: Array  # valid once the device reaches `copied`
    copied: Mark


class Slots:
    def __init__(self, hardware: Hardware, count: int, max_tokens: int, block_size: int) -> None:
        self._hardware = hardware
        self._block_size = block_size
        self._tokens = _lazy_table(count, max_tokens + 1)
        self._blocks = _lazy_table(count, max_tokens // block_size + 1)
        self._block_counts = np.zeros(count, np.int64)
        self._unwritten: Sampled | None = None
        self._awaited: Sampled | None = None  # whose samples the negative tokens stand for

    def begin(self, step: shard_pb2.Step, rows: Rows) -> None:
        """Take in what earlier steps sampled, then this step's joins, blocks and drafts."""
        self._catch_up()
        for join in step.joins:
            self._tokens[join.slot, : len(join.token_ids)] = integers(join.token_ids)
            self._block_counts[join.slot] = 0
        if step.grown_slots:
            self._grow(integers(step.grown_slots), integers(step.grown_blocks))
        if step.draft_ids:
            drafts = rows.drafts()
            self._tokens[drafts.slots, drafts.positions] = integers(step.draft_ids)

    def end(self, sampled: Sampled) -> None:
        self._unwritten = sampled

    def batch(self, rows: Rows) -> Batch:
        _, slots, positions = rows.tokens()
        columns, offsets = np.divmod(positions, self._block_size)
        longest = int(rows.ends.max())
        return Batch(
            token_ids=self.tokens_at(slots, positions),
            positions=self._upload(positions),
            cache_slots=self._upload(self._blocks[slots, columns] * self._block_size + offsets),
            query_starts=self._upload(rows.offsets),
            context_lengths=self._upload(rows.ends),
            block_tables=self._upload(self._blocks[rows.slots, : -(-longest // self._block_size)]),
            max_query_length=int(rows.lengths.max()),
            max_context_length=longest,
        )

    def tokens_at(self, slots: Array, positions: Array | slice) -> Tensor:
        """int32, on the device. Past the end of a sequence the ids are arbitrary."""
        tokens = self._upload(self._tokens[slots, positions])
        if self._awaited is None:
            return tokens
        samples = self._awaited.on_device[(-1 - tokens).clamp_(min=0).long()]
        return torch.where(tokens < 0, samples.int(), tokens)

    def _upload(self, array: Array) -> Tensor:
        return self._hardware.upload(array.astype(np.int32, copy=False))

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

    def _grow(self, slots: Array, blocks: Array) -> None:
        order = slots.argsort(kind="stable")
        slots = slots[order]
        earlier = np.arange(len(slots)) - slots.searchsorted(slots)  # pairs with the same slot
        self._blocks[slots, self._block_counts[slots] + earlier] = blocks[order]
        np.add.at(self._block_counts, slots, 1)


def _lazy_table(rows: int, columns: int) -> Array:
    """int32 zeros that may be larger than the machine: a page costs nothing until it is written."""
    flags = mmap.MAP_PRIVATE | (_MAP_NORESERVE if sys.platform == "linux" else 0)
    memory = mmap.mmap(-1, rows * columns * 4, flags=flags)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without huge pages refuses the advice
            memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.int32).reshape(rows, columns)
