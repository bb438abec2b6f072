"""Steps and batches that no router planned: for warm-up, padding and checks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardline_checkpoint.cache import CacheGroup
from shardline_proto import shard_pb2
from shardline_proto.sampling import Sampling
from shardline_shards.inputs.batch import Batch
from shardline_shards.inputs.chunks import Chunks
from shardline_shards.inputs.slots import Slots


class Prompt(NamedTuple):
    """A sequence whose tokens from `start` on are to be computed."""

    tokens: Sequence[int]
    start: int
    block_tables: Sequence[Sequence[int]]  # one for each cache group of keys and values
    sampling: Sampling = Sampling()
    state: int | None = None  # its block of the recurrent group, if there is one
    source_length: int = 0

    @classmethod
    def held_in(
        cls, groups: Sequence[CacheGroup], blocks: Sequence[int], tokens: Sequence[int], start: int
    ) -> "Prompt":
        """With those blocks in every group. The first of them holds its state."""
        tables = [blocks for group in groups if not group.recurrent]
        return cls(tokens, start, tables, state=blocks[0] if groups[-1].recurrent else None)


def synthetic_step(prompts: Sequence[Prompt], first_slot: int = 0) -> shard_pb2.Step:
    step = shard_pb2.Step()
    for slot, (tokens, start, tables, sampling, state, source) in enumerate(prompts, first_slot):
        step.joins.add(
            slot=slot,
            token_ids=tokens,
            prompt_length=len(tokens),
            sampling=sampling.encode(),
            source_length=source,
        )
        for group, table in enumerate(tables):
            step.new_blocks.extend(n for entry in enumerate(table) for n in (slot, group, *entry))
        if state is not None:
            step.state_reads.append(state if start else -1)
            step.state_writes.extend((len(step.slots), len(tokens) - 1, state))
        step.slots.append(slot)
        step.starts.append(start)
        step.lengths.append(len(tokens) - start)
        step.sample_counts.append(1)
    return step


def synthetic_decodes(groups: Sequence[CacheGroup], size: int, position: int) -> shard_pb2.Step:
    """A token at that position in each of the first slots. Slot i has its state in block i."""
    slots, ones = range(size), [1] * size
    step = shard_pb2.Step(slots=slots, starts=[position] * size, lengths=ones, sample_counts=ones)
    if groups[-1].recurrent:
        step.state_reads.extend(slots)
        step.state_writes.extend(n for slot in slots for n in (slot, position, slot))
    return step


def synthetic_batch(
    prompts: Sequence[Prompt], device: torch.device, block_size: int, longest: int | None = None
) -> Batch:
    """`longest` is the context that its block tables have room for."""
    chunks, tables = Chunks.of(step := synthetic_step(prompts)), prompts[0].block_tables
    room = longest or block_size * max(len(prompt.block_tables[0]) for prompt in prompts)
    slots = Slots(
        lambda array: torch.from_numpy(np.ascontiguousarray(array)).to(device),
        len(prompts),
        room,
        block_size,
        len(tables),
    )
    slots.begin(step, chunks)
    return Batch.of(chunks, slots, longest)
