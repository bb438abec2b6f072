"""Paged attention: which kernels a batch needs, and on what grids.

A chunk of several tokens goes to `prompts`, and a chunk of one to `decodes`, in any batch. A decode
is the fold, in order, of one partial result for each fixed segment of its context. With few of them
the segments are spread over many programs and `merge` folds them; with many, one program does
both. The arithmetic is the same, so a token's result does not depend on its batch.
"""

from dataclasses import dataclass
from math import gcd

import torch
import triton
from torch import Tensor

from shardline_shards.backends.base import Attention
from shardline_shards.backends.cuda import attention_kernels as kernels
from shardline_shards.backends.cuda.float8 import as_operand, type_name
from shardline_shards.backends.reference import ReferenceCache
from shardline_shards.inputs.batch import Batch

SEGMENT = 512  # keys
ENOUGH_PROGRAMS = 256  # about two for each multiprocessor of an A100 or an H100
# Partial results need room for the longest context, which in a graph is the longest allowed.
MAX_PARTIAL_BYTES = 256 << 20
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


def attend(
    queries: Tensor, cache: ReferenceCache, batch: Batch, attention: Attention, block_size: int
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
    )
    out = queries.new_empty(len(queries), attention.heads * size)
    block_tables = batch.block_tables[attention.cache_group]
    operands = (
        queries,
        out,
        as_operand(cache.keys),
        as_operand(cache.values),
        batch.query_starts,
        batch.context_lengths,
        block_tables,
        block_tables.stride(0),
        attention.distance_bias,
        batch.span_ends,
        attention.sinks,
    )
    _decodes(operands, out, batch, shape)
    if batch.max_query_length > 1:
        sequences, height = len(batch.context_lengths), min(32768 // head_bytes, 128)
        grid = len(queries) * shape.group // height + sequences, shape.kv_heads
        warps = 8 if height * padded_size > 8192 else 4
        kernels.prompts[grid](*operands, sequences, height, shape, num_warps=warps, num_stages=2)
    return out


def _decodes(
    operands: tuple[Tensor | int | None, ...], out: Tensor, batch: Batch, shape: Shape
) -> None:
    sequences, heads = len(batch.context_lengths), shape.kv_heads * shape.group
    segments = triton.cdiv(batch.max_context_length, SEGMENT)
    if shape.window is not None:
        segments = min(segments, triton.cdiv(shape.window, SEGMENT) + 1)
    workers = min(triton.cdiv(ENOUGH_PROGRAMS, sequences * shape.kv_heads), segments)
    if sequences * heads * segments * shape.padded_size * 4 > MAX_PARTIAL_BYTES:
        workers = 1
    sums = totals = None
    if workers > 1:
        sums = out.new_empty(sequences, heads, segments, shape.padded_size, dtype=torch.float32)
        totals = out.new_empty(sequences, heads, segments, 2, dtype=torch.float32)
    partials = sums, totals, segments, SEGMENT
    height = max(triton.next_power_of_2(shape.group), _MIN_DOT)
    grid = sequences, shape.kv_heads, workers
    # Unless it is given every register, ptxas may spill some to fit more programs on a chip.
    kernels.decodes[grid](*operands, *partials, height, shape, num_stages=3, maxnreg=255)
    if workers > 1:
        rows = batch.query_starts, batch.context_lengths, *operands[-2:]
        kernels.merge[sequences, heads](out, *rows, *partials, shape, num_warps=1)
