import math
import random

import pytest
import torch

from shardline_checkpoint.formats import QUANTIZED
from shardline_shards.backends.cuda import attention as launches
from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.backends.reference import ReferenceBackend, ReferenceCache
from shardline_shards.inputs.slots import _lazy_table
from shardline_shards.worker.self_check import check
from tests.shards.backends.cpu.cases import batch_of, qkv_width, random_attention, random_norm
from tests.shards.backends.cuda.comparison import CPU, assert_close, moved, precisions


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@precisions(torch.float32, torch.float16)
@pytest.mark.parametrize("width", [1, 576, 4096])
@pytest.mark.parametrize("centered", [False, True])
def test_add_norm(device, dtype, width, centered):
    x, residual = (torch.randn(2, 3, width) * 300 + 100).to(dtype)  # its squares overflow float16
    for arguments in [(x, residual), (x, None)]:
        arguments = *arguments, random_norm(width, centered)
        found = CudaBackend(device, dtype).add_norm(*(moved(a, device) for a in arguments))
        for pair in zip(found, ReferenceBackend(CPU, dtype).add_norm(*arguments), strict=True):
            assert_close(*pair)


@precisions(torch.float32, torch.float16)
@pytest.mark.parametrize("activation", [None, "silu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("gated", [False, True])
def test_linear(device, dtype, activation, gated):
    x, weight, bias = torch.randn(3, 64).to(dtype), torch.randn(2070, 64) / 8, torch.randn(2070) / 4
    found, expected = (
        backend.linear(x.to(backend.device), backend.matrix(weight, bias, gated=gated), activation)
        for backend in (CudaBackend(device, dtype), ReferenceBackend(CPU, dtype))
    )
    assert_close(found, expected)


ATTENTIONS = {
    "SmolLM2": {"heads": 6, "kv_heads": 2, "size": 64},
    "GPT-2": {"heads": 3, "kv_heads": 3, "size": 64, "rotated": 0},
    "Llama-3-70B": {"heads": 8, "kv_heads": 1, "size": 128},
    "Phi-3": {"heads": 2, "kv_heads": 2, "size": 96, "rotated": 72, "window": 24},
    "Gemma": {
        "heads": 2,
        "kv_heads": 1,
        "size": 256,
        "normed": True,
        "window": 70,
        "soft_cap": 1.5,
    },
    "sinks": {"heads": 4, "kv_heads": 2, "size": 64, "sinks": True, "window": 30},
    "chunks": {
        "heads": 4,
        "kv_heads": 2,
        "size": 32,
        "window": 23,
        "chunked": True,
        "values_normed": True,
    },
    "latent": {
        "heads": 6,
        "kv_heads": 1,
        "size": 88,
        "rotated": 16,
        "latent": 72,
        "values_normed": True,
    },
    "wide group": {"heads": 19, "kv_heads": 1, "size": 80, "normed": True, "window": 1},
}
# (start, end) of each row. They begin and end at, before and after the edges of blocks and tiles.
RAGGED = [
    (0, 1),
    (0, 16),
    (15, 16),
    (16, 17),
    (31, 33),
    (60, 129),
    (127, 128),
    (128, 129),
    (290, 291),
]


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    monkeypatch.setattr(launches, "SEGMENT", 128)


def context_for(rows, attention, dtype):
    """Scattered tables, and a cache that holds NaN wherever no sequence has written."""
    blocks = random.Random(0).sample(range(200), 200)
    chunks = [([blocks.pop() for _ in range(-(-end // 16))], start, end) for start, end in rows]
    cache = ReferenceBackend(CPU, dtype).cache(
        200, attention.kv_heads, attention.head_size, not attention.latent
    )
    written = batch_of([(table, 0, start) for table, start, _ in chunks]).cache_slots[0].long()
    for held in (cache.keys, cache.values):
        held.fill_(math.nan)
        held[written] = torch.randn(len(written), *held.shape[1:]).to(dtype)
    return chunks, cache


def attend(device, *arguments):
    qkv, cache, *others = (moved(argument, device) for argument in arguments)
    return CudaBackend(device, qkv.dtype).attend(qkv, cache, *others), cache


# The self-check below covers float16 in the interpreter.
@precisions(torch.float32)
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_over_a_ragged_batch(device, dtype, name):
    attention = random_attention(**ATTENTIONS[name])
    chunks, cache = context_for(RAGGED, attention, dtype)
    batch = batch_of(chunks)
    qkv = torch.randn(len(batch.positions), qkv_width(attention)).to(dtype)
    found, filled = attend(device, qkv, cache, batch, attention)
    assert_close(found, ReferenceBackend(CPU, dtype).attend(qkv, cache, batch, attention))
    assert_close(filled.keys.nan_to_num(99), cache.keys.nan_to_num(99))
    if attention.value_norm:
        assert_close(filled.values.nan_to_num(99), cache.values.nan_to_num(99))
    elif not attention.latent:
        assert torch.equal(filled.values.cpu().nan_to_num(99), cache.values.nan_to_num(99))


def test_cache_offsets_may_pass_32_bits(device):
    attention, dtype = random_attention(2, 1, 128), torch.float16
    far = 2**31 // (16 * 128)  # the first block whose offset an int32 cannot hold
    shape = 2, (far + 2) * 16, 1, 128
    if device.type == "cuda":
        held = torch.empty(shape, dtype=dtype, device=device)
    else:  # 8 GiB, of which a few pages are touched
        held = torch.from_numpy(_lazy_table(1, math.prod(shape) // 2)).view(dtype).view(shape)
    reference, large = ReferenceBackend(CPU, dtype), ReferenceCache(*held)
    small = reference.cache(2, 1, 128)
    for start, end in [(0, 20), (20, 21)]:
        qkv = torch.randn(end - start, qkv_width(attention)).to(dtype)
        batch = moved(batch_of([([far + 1, far], start, end)]), device)
        found = CudaBackend(device, dtype).attend(
            qkv.to(device), large, batch, moved(attention, device)
        )
        expected = reference.attend(qkv, small, batch_of([([1, 0], start, end)]), attention)
        assert_close(found, expected)
    assert torch.equal(large.values[-16:].cpu(), small.values[-16:])


@precisions(torch.float16)
@pytest.mark.parametrize("window", [None, 200])
def test_a_row_has_the_same_bits_in_any_batch(device, dtype, window, monkeypatch):
    attention = random_attention(4, 1, 64, window=window)
    chunks, cache = context_for([(400, 401), (3, 22), (20, 21)], attention, dtype)
    parts = torch.randn(21, qkv_width(attention)).to(dtype).split([1, 19, 1])

    def results(order):
        qkv, batch = torch.cat([parts[i] for i in order]), batch_of([chunks[i] for i in order])
        found, _ = attend(device, qkv, cache, batch, attention)
        return dict(zip(order, found.split([len(parts[i]) for i in order]), strict=True))

    alone = results([0]) | results([1]) | results([2])
    monkeypatch.setattr(launches, "LISTED_AT_ONCE", 2)
    for programs, scratch in [(1, 0), (2, 1 << 20)]:  # a task for each row, or for each segment
        monkeypatch.setattr(launches, "PROGRAMS", programs)
        monkeypatch.setattr(launches, "ATTENTION_SCRATCH_BYTES", scratch)
        torch.testing.assert_close(results([2, 1, 0]), alone, atol=0, rtol=0)


@precisions(torch.float16)
def test_the_backend_passes_its_self_check(device, dtype):
    findings = check(CudaBackend(device, dtype), QUANTIZED["bitsandbytes-nf4"])
    assert {operation: fault for operation, fault in findings if fault} == {}
