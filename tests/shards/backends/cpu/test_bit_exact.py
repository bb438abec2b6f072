"""A row's bits do not depend on the batch, the chunks, the blocks, the threads or on replay."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.backends.cpu.replay import MOST_ROWS
from tests.shards.backends.cpu.cases import (
    CACHE_DTYPES,
    FIXED_FORMS,
    FORMS,
    INSTRUCTION_SETS,
    batch_of,
    dtype_of,
    padding,
    poisoned_cache,
    qkv_width,
    random_attention,
    random_norm,
    random_weight,
)

on_every_build = pytest.mark.parametrize("build", INSTRUCTION_SETS)


@on_every_build
@pytest.mark.parametrize("form", FORMS + FIXED_FORMS)
@pytest.mark.parametrize("gated", [False, True])
def test_linear_and_norm(build, form, gated):
    inputs = 1664 if form in ("4-bit", *FIXED_FORMS) else 701 + 3 * gated
    weight, bias, norm = random_weight(form, 150, inputs), torch.randn(150), random_norm(inputs)
    x = torch.randn(210, inputs)

    def in_batches_of(rows, threads):
        cpu = CpuBackend(dtype_of(form), threads=threads, instruction_set=build)
        matrix = cpu.matrix(weight, bias, gated=gated)
        normed = (cpu.add_norm(part, None, norm)[0] for part in x.split(rows))
        return torch.cat([cpu.linear(part, matrix, "silu") for part in normed])

    alone = in_batches_of(1, threads=1)
    for rows in [*range(1, 14), 31, 97, 210]:
        assert torch.equal(in_batches_of(rows, threads=1 + rows % 4), alone), rows


@on_every_build
@pytest.mark.parametrize("form", FORMS + FIXED_FORMS)
def test_wide_rows_are_taken_in_slices_by_several_pairs_of_panels(build, form):
    inputs = 4160 if form in ("4-bit", *FIXED_FORMS) else 4163
    cpu, weight = CpuBackend(dtype_of(form), 1, build), random_weight(form, 530, inputs)
    x, matrix = torch.randn(50, inputs), cpu.matrix(weight)
    together = cpu.linear(x, matrix)
    assert torch.equal(
        torch.cat([cpu.linear(part, matrix) for part in x.split([1, 2, 7, 40])]), together
    )
    expected = x @ cpu.embed(torch.arange(530), matrix).T
    torch.testing.assert_close(together, expected, atol=1e-3 * expected.abs().max(), rtol=0)


@on_every_build
@pytest.mark.parametrize("dtype", CACHE_DTYPES.values(), ids=CACHE_DTYPES)
@pytest.mark.parametrize(
    "options",
    [
        {"heads": 9, "kv_heads": 3, "size": 64},
        {"heads": 2, "kv_heads": 2, "size": 40, "window": 23, "soft_cap": 5.0, "normed": True},
        {"heads": 7, "kv_heads": 1, "size": 6, "window": 50},
    ],
)
def test_attention(build, dtype, options):
    attention, lengths = random_attention(**options), [150, 33, 80]
    qkv = [torch.randn(length, qkv_width(attention)) for length in lengths]

    def in_random_steps(seed, sizes):
        rng = random.Random(seed)
        cpu = CpuBackend(torch.float32, 1 + seed % 3, build, cache_dtype=dtype)
        cache, blocks = poisoned_cache(cpu, 30, attention), rng.sample(range(30), 30)
        results = [[] for _ in lengths]
        while waiting := [i for i, length in enumerate(lengths) if len(results[i]) < length]:
            chosen = rng.sample(waiting, rng.randint(1, len(waiting)))
            spans = [(i, len(results[i]), len(results[i]) + rng.choice(sizes)) for i in chosen]
            spans = [(i, begin, min(end, lengths[i])) for i, begin, end in spans]
            batch = batch_of([(blocks[i::3], begin, end) for i, begin, end in spans])
            rows = torch.cat([qkv[i][begin:end] for i, begin, end in spans])
            out = iter(cpu.attend(rows, cache, batch, attention))
            for i, begin, end in spans:
                results[i].extend(itertools.islice(out, end - begin))
        return torch.stack(list(itertools.chain(*results)))

    whole = in_random_steps(0, [1000])
    for seed, sizes in enumerate([[1], [1, 2, 3], [5, 16], [1, 7, 40]], start=1):
        assert torch.equal(in_random_steps(seed, sizes), whole), sizes


class TinyModel:
    def __init__(self, cpu, on_hidden=lambda hidden: hidden):
        torch.manual_seed(0)
        self.cpu, self.on_hidden, self.calls = cpu, on_hidden, 0
        self.attention, self.norm = random_attention(4, 2, 8), random_norm(32)
        self.tokens, self.places = (cpu.matrix(torch.randn(512, 32)) for _ in range(2))
        self.layers = [
            (
                cpu.matrix(random_weight("float32", 64, 32)),
                cpu.matrix(random_weight("float32", 64, 32), gated=True),
                cpu.cache(96, 2, 8),
            )
            for _ in range(3)
        ]

    def forward(self, batch):
        cpu, self.calls = self.cpu, self.calls + 1
        x = cpu.embed(batch.token_ids, self.tokens)
        residual = cpu.embed(batch.positions, self.places)
        for qkv, mlp, cache in self.layers:
            x, residual = cpu.add_norm(x, residual, self.norm)
            x = cpu.attend(cpu.linear(x, qkv), cache, batch, self.attention)
            x = self.on_hidden(cpu.linear(x, mlp, "silu"))
        return cpu.add_norm(x, residual, self.norm)[0]


@pytest.mark.parametrize(
    ("on_hidden", "calls"),
    [(lambda x: x, 2), (lambda x: x * 2, 5), (torch.Tensor.relu_, 5)],
    ids=["replayed", "computes in torch", "overwrites in torch"],
)
def test_replay_equals_plain_calls(on_hidden, calls):
    cpu = CpuBackend(torch.bfloat16, threads=2)
    plain, recorded = TinyModel(cpu, on_hidden), TinyModel(cpu, on_hidden)
    forward = cpu.accelerate(recorded.forward, padding)
    a, b, c = torch.randperm(96).view(3, 32).tolist()
    for chunks in (
        [(a, 0, 20), (b, 0, 3)],
        [(b, 3, 4)],
        [(a, 20, 400), (b, 4, 400), (c, 0, MOST_ROWS - 700)],  # too long to replay
        [(b, 400, 401), (a, 400, 401)],
    ):
        ids = [
            random.Random(end).randrange(512) for _, begin, end in chunks for _ in range(begin, end)
        ]
        batch = batch_of(chunks, ids)
        assert torch.equal(forward(batch), plain.forward(batch))
    assert recorded.calls == calls


def test_more_threads_and_callers_than_cores():
    alone, crowded = (CpuBackend(torch.float32, threads=threads) for threads in (1, 9))
    weight, x = torch.randn(700, 40), torch.randn(3, 40)
    expected, matrix = alone.linear(x, alone.matrix(weight)), crowded.matrix(weight)
    with ThreadPoolExecutor(3) as callers:
        results = callers.map(lambda _: crowded.linear(x, matrix), range(1500))
        assert all(torch.equal(result, expected) for result in results)
