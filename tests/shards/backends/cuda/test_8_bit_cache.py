"""torch's own conversion to 8-bit floats is the oracle."""

import pytest
import torch

from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.worker.self_check import check
from tests.shards.backends.cpu.cases import batch_of, qkv_width, random_attention
from tests.shards.backends.cuda.comparison import CPU, assert_close, moved, precisions

pytestmark = pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def step(backend, cache, qkv, chunks, attention):
    qkv, *others = (moved(each, backend.device) for each in (qkv, batch_of(chunks), attention))
    return backend.attend(qkv, cache, *others).cpu()


@pytest.mark.parametrize("backend_class", [ReferenceBackend, CudaBackend])
def test_values_round_to_the_nearest_and_saturate(device, kind, backend_class):
    exact = torch.arange(128, dtype=torch.uint8).view(kind).float()
    exact = exact[exact.isfinite()]
    ties = (exact[1:] + exact[:-1]) / 2
    near = [ties.nextafter(torch.tensor(towards)) for towards in (0.0, torch.inf)]
    beyond = exact[-1] * torch.tensor([1.01, 1.2, 2, 1e30, torch.inf])
    sizes = torch.cat([exact, ties, *near, beyond, torch.tensor([1e-30])])
    given = torch.cat([sizes, -sizes, torch.zeros(1024 - 2 * len(sizes))]).view(16, 64)

    backend = backend_class(device, torch.float32, cache_dtype=kind)
    cache, qkv = backend.cache(1, 1, 64), torch.cat([torch.zeros(16, 64), given, given], dim=1)
    result = step(backend, cache, qkv, [([0], 0, 16)], random_attention(1, 1, 64, rotated=0))
    expected = given.clamp(-exact[-1], exact[-1]).to(kind)
    for held in (cache.keys, cache.values):
        assert torch.equal(held.cpu().view(torch.uint8)[:, 0], expected.view(torch.uint8))
    means = expected.float().cumsum(0) / torch.arange(1, 17).unsqueeze(1)  # every score is 0
    torch.testing.assert_close(result, means, rtol=1e-5, atol=1e-6 * float(exact[-1]))


@precisions(torch.float16)
def test_attention_is_that_over_the_rounded_keys_and_values(device, dtype, kind):
    attention = random_attention(4, 2, 96, rotated=0, window=70)
    backend, plain = CudaBackend(device, dtype, cache_dtype=kind), ReferenceBackend(CPU, dtype)
    cache, plain_cache = backend.cache(8, 2, 96), plain.cache(8, 2, 96)
    for held in (cache.keys, cache.values):
        held.view(torch.uint8).fill_(0xFF)  # NaN in both types
    for start, end in [(0, 90), (90, 91)]:
        qkv = torch.randn(end - start, qkv_width(attention)).to(dtype)
        rounded = torch.cat([qkv[:, : 4 * 96], qkv[:, 4 * 96 :].to(kind).to(dtype)], dim=1)
        chunks = [([7, 2, 5, 0, 3, 6], start, end)]
        expected = step(plain, plain_cache, rounded, chunks, attention)
        assert_close(step(backend, cache, qkv, chunks, attention), expected)


@precisions(torch.float16)
def test_a_row_has_the_same_bits_in_any_batch(device, dtype, kind):
    attention, backend = random_attention(2, 1, 64), CudaBackend(device, dtype, cache_dtype=kind)
    qkv, cache = torch.randn(60, qkv_width(attention)).to(dtype), backend.cache(7, 1, 64)
    alone = step(backend, cache, qkv[:40], [([0, 1, 2], 0, 40)], attention)
    first = step(backend, cache, qkv[:23], [([3, 4, 5], 0, 23)], attention)
    rest = step(backend, cache, qkv[23:56], [([3, 4, 5], 23, 40), ([6], 0, 16)], attention)
    assert torch.equal(torch.cat([first, rest[:17]]), alone)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_backend_passes_its_self_check(gpu, dtype, kind):
    assert not any(fault for _, fault in check(CudaBackend(gpu, dtype, cache_dtype=kind)))
