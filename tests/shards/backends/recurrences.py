"""Shapes of recurrent layers, and steps through them."""

from dataclasses import replace

import torch

from shardline_shards.backends.recurrence import GatedNorm
from tests.shards.backends.cpu.cases import batch_of

# delta rule, heads, groups, key size, value size, taps, step limits
SHAPES = {
    "Qwen3.5": (True, 3, 1, 128, 128, 4),
    "Mamba-2": (False, 4, 2, 128, 64, 4),
    "odd delta": (True, 2, 2, 7, 21, 2),
    "odd Mamba-2": (False, 3, 1, 10, 5, 5, (0.3, 0.8)),
}


def random_gated_norm(width, group_size, gate_first, **place):
    weight = torch.rand(width) + 0.5
    return GatedNorm(weight=weight, eps=1e-5, group_size=group_size, gate_first=gate_first, **place)


def poisoned_pools(layer, blocks, device="cpu"):
    return [torch.full((blocks, *shape), torch.nan, device=device) for shape in layer.state_shapes]


def state_batch(chunks):
    """A chunk is the block that it reads, and the block that each of its tokens writes."""
    batch = batch_of([([0] * len(writes), 0, len(writes)) for _, writes in chunks])
    slots = torch.tensor([block for _, writes in chunks for block in writes], dtype=torch.int32)
    tables = torch.tensor([[read] for read, _ in chunks], dtype=torch.int32)
    return replace(batch, cache_slots=(slots,), block_tables=(tables,))


def run_to(block, length):
    return [-1] * (length - 1) + [block]


# Prompts with a snapshot; two that go on from it, beside drafts; decodes after a rejected draft.
STEPS = [
    [(-1, [*run_to(1, 9), *run_to(0, 10)]), (-1, [2]), (-1, [-1, 3])],
    [(1, run_to(4, 3)), (0, [0, 6, 7]), (1, [5]), (2, [-1, 2])],
    [(6, [6]), (4, [4]), (5, [5]), (2, [2]), (3, [3])],
]
