"""Steps and batches that no router planned: for warm-up, padding and checks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardline_proto import shard_pb2
from shardline_proto.sampling import Sampling
from shardline_shards.inputs.batch import Batch
from shardline_shards.inputs.chunks import Chunks
from shardline_shards.inputs.slots import Slots


class Prompt(NamedTuple):
    """A sequence whose tokens from `start` on are to be computed."""

    tokens: Sequence[int]
    start: int
    block_tables: Sequence[Sequence[int]]  # one for each cache group
    sampling: Sampling = Sampling()


def synthetic_step(prompts: Sequence[Prompt], first_slot: int = 0) -> shard_pb2.Step:
    step = shard_pb2.Step()
    for slot, (tokens, start, tables, sampling) in enumerate(prompts, first_slot):
        step.joins.add(
            slot=slot, token_ids=tokens, prompt_length=len(tokens), sampling=sampling.encode()
        )
        for group, table in enumerate(tables):
            step.new_blocks.extend(n for entry in enumerate(table) for n in (slot, group, *entry))
        step.slots.append(slot)
        step.starts.append(start)
        step.lengths.append(len(tokens) - start)
        step.sample_counts.append(1)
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
