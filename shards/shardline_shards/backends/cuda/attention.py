"""Paged attention: which kernels a batch needs, and on what grids.

A chunk of several tokens goes to `prompts`, and a chunk of one to `decodes`, in any batch. A decode
is the fold, in order, of one partial result for each fixed segment of its context. The batch's
segments make one list of tasks, which is spread over the card, and `merge` folds the results.

When exact, a prompt folds the same segments in tiles of the same shape, so a token's result does
not depend on its chunk either.
"""

from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from shardline_checkpoint.gpu_memory import ATTENTION_SCRATCH_BYTES
from shardline_shards.backends.base import Attention
from shardline_shards.backends.cuda import attention_kernels as kernels
from shardline_shards.backends.cuda.float8 import as_operand, type_name
from shardline_shards.backends.reference import ReferenceCache
from shardline_shards.inputs.batch import Batch

SEGMENT = 512  # keys
PROGRAMS = 1024  # about eight for each multiprocessor of an A100 or an H100
LISTED_AT_ONCE = 256  # sequences
_MIN_DOT = 16  # the smallest side that tl.dot takes


@dataclass(frozen=True)
class Shape:
    """What the kernels are compiled for."""

    kv_heads: int
    group: int  # query heads for each KV head
    size: int
    padded_size: int
    block_size: int
    cache_type: str
    keys_at_once: int
    window: int | None
    scale: float
    soft_cap: float | None
    chunked: bool
    # A latent key has `extra` values before its `size`, and all heads read the cache's one.
    is_latent: bool
    extra: int
    padded_extra: int
    sees: str
    farthest: int  # of a distance bias
    segment: int
    exact: bool


class Tasks(NamedTuple):
    starts: Tensor  # int32 [sequences + 1]
    sums: Tensor  # float32 [tasks, heads, padded_size]
    totals: Tensor  # float32 [tasks, heads, 2]: the peak, and the weights' total


def attend(
    queries: Tensor,
    cache: ReferenceCache,
    batch: Batch,
    attention: Attention,
    block_size: int,
    exact: bool,
) -> Tensor:
    size, extra = attention.value_size, attention.head_size - attention.value_size
    padded_size, padded_extra = (max(triton.next_power_of_2(n), _MIN_DOT) for n in (size, extra))
    # A tile could not hold all the heads that share a latent, so they go in groups.
    group = (
        gcd(attention.heads, _MIN_DOT)
        if attention.latent
        else attention.heads // attention.kv_heads
    )
    head_bytes = padded_size * queries.element_size()
    # Tiles are sized in bytes, to fit the 99 KB of shared memory that an A10 or an L4 has.
    keys_at_once = min(16384 // head_bytes, 64)
    if cache.keys.itemsize == 1:  # widening them takes registers
        keys_at_once //= 2
    shape = Shape(
        kv_heads=attention.heads // group,
        group=group,
        size=size,
        padded_size=padded_size,
        block_size=block_size,
        cache_type=type_name(cache.keys),
        keys_at_once=max(keys_at_once, _MIN_DOT),
        window=attention.window,
        scale=attention.scale,
        soft_cap=attention.soft_cap,
        chunked=attention.chunked,
        is_latent=bool(attention.latent),
        extra=extra,
        padded_extra=padded_extra,
        sees=attention.sees,
        farthest=0 if attention.distance_bias is None else attention.distance_bias.shape[1] // 2,
        segment=SEGMENT,
        exact=exact,
    )
    out = queries.new_empty(len(queries), attention.heads * size)
    block_tables, sequences = batch.block_tables[attention.cache_group], len(batch.context_lengths)
    operands = (
        queries,
        as_operand(cache.keys),
        as_operand(cache.values),
        batch.query_starts,
        batch.context_lengths,
        block_tables,
        block_tables.stride(0),
        attention.distance_bias,
        batch.span_ends,
        sequences,
    )
    height = max(triton.next_power_of_2(group), _MIN_DOT)
    # Unless it is given every register, ptxas may spill some to fit more programs on a chip.
    options = {"num_warps": 4, "num_stages": 3, "maxnreg": 255, "enable_fp_fusion": not exact}
    tasks = _list_tasks(batch, shape)
    workers = min(len(tasks.sums), triton.cdiv(PROGRAMS, shape.kv_heads))
    kernels.decodes[workers, shape.kv_heads](*operands, *tasks, height, shape, **options)
    kernels.merge[sequences, attention.heads](
        out, batch.query_starts, attention.sinks, *tasks, shape, **options | {"num_warps": 1}
    )
    if batch.max_query_length > 1:
        if not exact:
            height = min(32768 // head_bytes, 64 if cache.keys.itemsize == 1 else 128)
            shape = replace(shape, keys_at_once=min(shape.keys_at_once, 32))  # or registers spill
            options |= {"num_warps": 8 if height * padded_size > 8192 else 4, "num_stages": 2}
        grid = len(queries) * group // height + sequences, shape.kv_heads
        kernels.prompts[grid](*operands, attention.sinks, out, height, shape, **options)
    return out


def _list_tasks(batch: Batch, shape: Shape) -> Tasks:
    """The list is made on the device, so that a graph serves contexts of any length."""
    sequences, heads = len(batch.context_lengths), shape.kv_heads * shape.group
    segments = triton.cdiv(batch.max_context_length, SEGMENT)
    if shape.window is not None:
        segments = min(segments, triton.cdiv(shape.window, SEGMENT) + 1)
    room = ATTENTION_SCRATCH_BYTES // (heads * shape.padded_size * 4)
    most = max(min(sequences * segments, room), sequences)
    new = batch.context_lengths.new_empty
    tasks = Tasks(
        new(sequences + 1, dtype=torch.int32),
        new(most, heads, shape.padded_size, dtype=torch.float32),
        new(most, heads, 2, dtype=torch.float32),
    )
    rows = batch.query_starts, batch.context_lengths, batch.span_ends, sequences
    kernels.list_tasks[(1,)](tasks.starts, *rows, most - sequences, LISTED_AT_ONCE, shape)
    return tasks
