"""Random weights and batches for the tests of the CPU kernels."""

from platform import machine

import torch

from shardline_shards import _kernels
from shardline_shards.backends.base import Attention, Norm, Rotary
from shardline_shards.inputs.batch import Batch
from tests.shards.backends import layouts

INSTRUCTION_SETS = _kernels.instruction_sets()
# x86-64 without FMA rounds twice where the others round once.
SAME_BITS = [name for name in INSTRUCTION_SETS if name != "portable" or machine() != "x86_64"]
ROW_COUNTS = [*range(14), 19, 25, 32, 199]  # every height of tile, and several bands
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CACHE_DTYPES = DTYPES | {"e4m3fn": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
FORMS = [*DTYPES, "int8", "4-bit"]
FIXED_FORMS = ["fixed bfloat16", "fixed 4-bit"]  # on a build with fixed point, in whole blocks
BLOCK = 16


def dtype_of(form):
    return torch.bfloat16 if form in FIXED_FORMS else DTYPES.get(form, torch.float32)


def random_weight(form, rows, inputs):
    """Products with unit normal inputs are about unit normal."""
    size = max(inputs, 1) ** -0.5
    if form == "int8":
        return layouts.random_weight("int8-row", rows, inputs)
    if form.endswith("4-bit"):
        return layouts.random_weight("nf4", rows, inputs)
    return torch.randn(rows, inputs) * size


def random_norm(width, centered=False):
    return Norm(torch.rand(width) + 0.5, torch.randn(width) if centered else None, 1e-5, centered)


def random_attention(heads, kv_heads, size, rotated=None, normed=False, sinks=False, **options):
    angles = torch.rand(512, (size if rotated is None else rotated) // 2) * 6.28
    if angles.numel():
        options["rotary"] = Rotary(angles.cos(), angles.sin())
    if normed:
        options.update(query_norm=random_norm(size), key_norm=random_norm(size, centered=True))
    if sinks:
        options.update(sinks=torch.randn(heads) * 3, query_gains=torch.rand(512) + 0.5)
    if options.pop("values_normed", False):
        options["key_norm" if options.get("latent") else "value_norm"] = random_norm(
            options.get("latent", size)
        )
    return Attention(heads, kv_heads, size, size**-0.5, **options)


def qkv_width(attention):
    return attention.inputs


def batch_of(chunks, token_ids=None):
    """A chunk is (block table, first position, end position)."""
    positions = [position for _, begin, end in chunks for position in range(begin, end)]
    slots = [
        table[position // BLOCK] * BLOCK + position % BLOCK
        for table, begin, end in chunks
        for position in range(begin, end)
    ]
    lengths = [end - begin for _, begin, end in chunks]
    width = max(len(table) for table, _, _ in chunks)
    arrays = (
        token_ids or [0] * len(positions),
        positions,
        slots,
        [sum(lengths[:count]) for count in range(len(chunks) + 1)],
        [end for _, _, end in chunks],
        [[*table, *[10**6] * (width - len(table))] for table, _, _ in chunks],
    )
    ids, places, slots, starts, ends, tables = (torch.tensor(a, dtype=torch.int32) for a in arrays)
    longest = max(lengths), int(ends.max())
    nothing = torch.full_like(ids, -1), torch.zeros_like(ids)  # no adapter and no span
    return Batch(ids, places, (slots,), starts, ends, (tables,), *nothing, *longest)


def padding(size):
    return batch_of([([0], 0, 1)] * size)


def poisoned_cache(backend, blocks, attention):
    """Every slot holds NaN until it is written."""
    cache = backend.cache(blocks, attention.kv_heads, attention.head_size, not attention.latent)
    cache.held.fill_(0xFF)
    return cache
