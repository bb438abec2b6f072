"""Each kernel against the reference backend, on every instruction set that this machine runs."""

import dataclasses
import itertools

import psutil
import pytest
import torch

from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.backends.reference import ReferenceBackend, activate
from tests.shards.backends.cpu.cases import (
    CACHE_DTYPES,
    DTYPES,
    FIXED_FORMS,
    FORMS,
    INSTRUCTION_SETS,
    ROW_COUNTS,
    batch_of,
    dtype_of,
    poisoned_cache,
    qkv_width,
    random_attention,
    random_norm,
    random_weight,
)

ACTIVATIONS = [None, "silu", "gelu", "gelu_tanh"]


@pytest.fixture(params=INSTRUCTION_SETS)
def backends(request):
    """Makes the backend under test, and its oracle."""
    return lambda dtype=torch.float32, cache_dtype=None: (
        CpuBackend(dtype, threads=2, instruction_set=request.param, cache_dtype=cache_dtype),
        ReferenceBackend(torch.device("cpu"), dtype, cache_dtype),
    )


def assert_close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual, expected.float(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("gated", [False, True])
def test_linear(backends, form, gated):
    pair = backends(dtype_of(form))
    widths = [64, 192, 576] if form == "4-bit" else [1, 7, 64, 301]
    if form == "bfloat16" and pair[0]._kernels.has_fixed_point:
        widths.remove(64)  # test_fixed_point.py has whole blocks
    shapes = itertools.product([1, 15, 32, 81], widths)
    for case, (outputs, inputs) in enumerate(shapes):
        weight = random_weight(form, outputs * (1 + gated), inputs)
        bias = torch.randn(outputs * (1 + gated)) if case % 3 else None
        matrices = [backend.matrix(weight, bias, gated=gated) for backend in pair]
        for rows in ROW_COUNTS:
            x, activation = torch.randn(rows, inputs), ACTIVATIONS[(case + rows) % 4]
            assert_close(*(b.linear(x, m, activation) for b, m in zip(pair, matrices, strict=True)))


@pytest.mark.parametrize("form", FORMS + FIXED_FORMS)
def test_a_rank_may_hold_none_of_a_matrix(backends, form):
    cpu, _ = backends(dtype_of(form))
    no_outputs = cpu.matrix(random_weight(form, 0, 64), gated=True)
    no_inputs = cpu.matrix(random_weight(form, 5, 0), torch.arange(5.0))
    for rows in (1, 30):
        nothing = cpu.linear(torch.randn(rows, 64), no_outputs, "silu")
        assert torch.equal(cpu.linear(nothing, no_inputs), torch.arange(5.0).expand(rows, 5))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(backends, activation):
    cpu, _ = backends()
    x = torch.cat([torch.linspace(-120, 120, 9601), torch.tensor([-1e12, 1e12, torch.nan])])[
        :, None
    ]
    actual = cpu.linear(x, cpu.matrix(torch.ones(1, 1)), activation)
    expected = activate(x.double(), activation).float()
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_is_widened_exactly(backends, dtype):
    cpu, _ = backends(dtype)
    table = torch.arange(-(2**15), 2**15).short().view(dtype).view(2048, 32)
    actual = cpu.embed(torch.arange(2048, dtype=torch.int32), cpu.matrix(table))
    torch.testing.assert_close(actual, table.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_cache_rounds_as_torch_does(backends, dtype):
    """With one token in its context, a query's result is that token's stored value."""
    cpu, _ = backends(dtype)
    exact = torch.arange(-(2**15), 2**15).short().view(dtype).float().nan_to_num(0, 0, 0)
    ties = exact / 2 + exact.roll(1) / 2
    values = torch.cat([ties, ties * 1.0001, torch.tensor([65519.0, 65520.0] * 128)]).view(-1, 256)
    attention = random_attention(1, 1, 256, rotated=0)
    qkv = torch.cat([torch.zeros(len(values), 512), values], dim=1)
    batch = batch_of([([block], 0, 1) for block in range(len(values))])
    actual = cpu.attend(qkv, cpu.cache(len(values), 1, 256), batch, attention)
    assert torch.equal(actual, values.to(dtype).float())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_8_bit_cache_saturates_and_rounds_as_torch_does(backends, dtype):
    cpu, _ = backends(cache_dtype=dtype)
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()  # every tie is one
    values = torch.cat([halves, halves * 1.000001, halves * 0.999999]).view(-1, 256)
    qkv = torch.cat([torch.zeros(len(values), 512), values], dim=1)
    batch = batch_of([([block], 0, 1) for block in range(len(values))])
    cache = cpu.cache(len(values), 1, 256)
    actual = cpu.attend(qkv, cache, batch, random_attention(1, 1, 256, rotated=0))
    largest = torch.finfo(dtype).max
    expected = values.clamp(-largest, largest).to(dtype).float()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)
    assert cache.held.nbytes == len(values) * 16 * 2 * 256


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_embed_gives_zeros_for_the_ids_of_other_ranks(backends, dtype):
    table, ids = torch.randn(37, 21), torch.arange(200, dtype=torch.int32) % 60
    assert_close(*(b.embed(ids, b.matrix(table), 10) for b in backends(dtype)), tolerance=0)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [1, 7, 64, 579])
def test_add_norm(backends, centered, width):
    cpu, reference = backends()
    norm, x = random_norm(width, centered), torch.randn(19, width) + 3
    for residual in (None, torch.randn(19, width)):
        expected = reference.add_norm(x, residual, norm)
        actual = cpu.add_norm(x.clone(), residual, norm)
        assert_close(actual[0], expected[0])
        assert torch.equal(actual[1], expected[1])


ATTENTIONS = {
    "grouped": {"heads": 9, "kv_heads": 3, "size": 64},
    "plain": {"heads": 2, "kv_heads": 2, "size": 48, "rotated": 0},
    "one kv head": {"heads": 8, "kv_heads": 1, "size": 128},
    "tiny head": {"heads": 4, "kv_heads": 2, "size": 2},
    "odd head, partly rotated": {"heads": 5, "kv_heads": 1, "size": 21, "rotated": 10},
    "large head, normed": {"heads": 2, "kv_heads": 1, "size": 256, "normed": True},
    "window of one": {"heads": 2, "kv_heads": 2, "size": 8, "window": 1},
    "window": {"heads": 3, "kv_heads": 3, "size": 32, "window": 21},
    "tight cap": {"heads": 4, "kv_heads": 2, "size": 16, "soft_cap": 0.5, "window": 32},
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
        "heads": 20,
        "kv_heads": 1,
        "size": 88,
        "rotated": 16,
        "latent": 72,
        "values_normed": True,
    },
    "loose cap": {"heads": 4, "kv_heads": 2, "size": 16, "soft_cap": 50.0},
}


@pytest.mark.parametrize("dtype", CACHE_DTYPES.values(), ids=CACHE_DTYPES)
@pytest.mark.parametrize("case", ATTENTIONS)
def test_attend_through_prefill_chunks_and_decode(backends, dtype, case):
    cpu, reference = backends(cache_dtype=dtype)
    attention = random_attention(**ATTENTIONS[case])
    cache = poisoned_cache(cpu, 24, attention)
    reference_cache = reference.cache(
        24, attention.kv_heads, attention.head_size, not attention.latent
    )
    a, b, c = torch.randperm(24).view(3, 8).tolist()
    # A normed key may differ in its last bit, and so round to the neighbouring 16-bit value.
    rounds_apart = bool(attention.key_norm or attention.value_norm) and dtype != torch.float32
    for chunks in (
        [(a, 0, 37), (b[:1], 0, 1)],
        [(b, 1, 2), (a, 37, 100), (c, 0, 16)],
        [(a, 100, 101), (b, 2, 3), (c, 16, 17)],
        [(c, 17, 47), (a, 101, 105)],
        [(c, 47, 48)],
    ):
        batch = batch_of(chunks)
        qkv = torch.randn(len(batch.positions), qkv_width(attention))
        expected = reference.attend(qkv, reference_cache, batch, attention)
        actual = cpu.attend(qkv, cache, batch, attention)
        assert_close(actual, expected, torch.finfo(dtype).eps if rounds_apart else 2e-5)


def test_a_cache_takes_memory_only_as_it_is_used():
    cpu, attention = CpuBackend(torch.bfloat16, threads=1), random_attention(8, 8, 128)
    before = psutil.Process().memory_info().rss
    cache = cpu.cache(2**14, 8, 128)
    batch = batch_of([([block], 0, 1) for block in range(0, 2**14, 2**8)])
    cpu.attend(torch.randn(64, qkv_width(attention)), cache, batch, attention)
    assert cache.held.nbytes == 2**30
    assert psutil.Process().memory_info().rss - before < 2**25


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("cache_slots", [0, 64], "slot is outside the cache"),
        ("cache_slots", [0, -1], "slot is outside the cache"),
        ("positions", [0, 512], "outside the rotary table"),
        ("block_tables", [[4]], "block is outside the cache"),
        ("context_lengths", [17], "longer than its block table"),
        ("context_lengths", [1], "more queries than context"),
        ("query_starts", [0, 3], "does not cover the tokens"),
        ("query_starts", [0], "lengths"),
        ("cache_slots", [0], "lengths"),
    ],
)
def test_a_batch_that_points_outside_its_buffers_is_refused(field, values, message):
    cpu, attention = CpuBackend(torch.float32, threads=1), random_attention(1, 1, 8)
    batch, broken = batch_of([([0], 0, 2)]), torch.tensor(values, dtype=torch.int32)
    by_group = isinstance(getattr(batch, field), tuple)
    batch = dataclasses.replace(batch, **{field: (broken,) if by_group else broken})
    with pytest.raises(ValueError, match=message):
        cpu.attend(torch.zeros(2, 24), cpu.cache(4, 1, 8), batch, attention)


@pytest.mark.parametrize("x", [torch.zeros(2, 7), torch.zeros(2, 8).half(), torch.zeros(8, 2).T])
def test_activations_of_the_wrong_shape_or_type_are_refused(x):
    cpu = CpuBackend(torch.float32, threads=1)
    with pytest.raises(ValueError, match=r"expected contiguous float32 \[2, 8\]"):
        cpu.linear(x, cpu.matrix(torch.zeros(4, 8)))
