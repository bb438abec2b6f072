import pytest
import torch

from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.backends.packed import Packed, stack
from shardline_shards.backends.reference import ReferenceBackend
from tests.shards.backends.cuda.comparison import CPU, assert_close, precisions
from tests.shards.backends.layouts import LAYOUTS, VARIANTS, random_weight


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def on_both(device, dtype, x, weight, bias=None, activation=None):
    gated = activation is not None
    return [
        backend.linear(x.to(backend.device), backend.matrix(weight, bias, gated=gated), activation)
        for backend in (CudaBackend(device, dtype), ReferenceBackend(CPU, dtype))
    ]


@precisions(torch.float16)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_product_with_ragged_edges(device, dtype, variant):
    x, weight = torch.randn(3, 291).to(dtype), random_weight(variant, 38, 291)
    assert_close(*on_both(device, dtype, x, weight, torch.randn(38)))


@precisions(torch.float32)
@pytest.mark.parametrize("variant", ["nf4", "q4_k+q6_k", "awq+floats", "three-orders"])
def test_a_gated_product_of_many_rows(device, dtype, variant):
    x, weight = (torch.randn(70, 256) / 2).to(dtype), random_weight(variant, 64, 256)
    assert_close(*on_both(device, dtype, x, weight, torch.randn(64) / 4, "silu"))


@precisions(torch.float32)
@pytest.mark.parametrize(("variant", "start"), [("fp8-block", 96), ("awq", 40), ("q5_k", 192)])
def test_a_slice_that_parts_a_group(device, dtype, variant, start):
    weight = stack([random_weight(variant, 8, 512).columns(range(start, start + 200))])
    assert_close(*on_both(device, dtype, torch.randn(2, 200).to(dtype), weight))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_lookup_gives_the_unpacked_rows(device, variant):
    weight, backend = random_weight(variant, 12, 600), CudaBackend(device, torch.float32)
    ids = torch.tensor([4, 5, 11, 16, 17], dtype=torch.int32)
    expected = torch.cat([torch.zeros(1, 600), weight.unpack()[[0, 6, 11]], torch.zeros(1, 600)])
    for each in (backend, ReferenceBackend(device, torch.float32)):
        found = each.embed(ids.to(device), each.matrix(weight), 5)
        assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize("variant", ["fp8-row", "fp8-e5m2"])
def test_every_finite_8_bit_float_is_read_exactly(device, variant):
    layout, backend = LAYOUTS[variant], CudaBackend(device, torch.float32)
    codes = torch.arange(256, dtype=torch.uint8)
    values = codes.view(getattr(torch, layout.values)).float()
    scales = torch.ones(1, 1, dtype=getattr(torch, layout.scale_type))
    weight = Packed.from_codes(layout, codes[values.isfinite()].unsqueeze(0), scales=scales)
    found = backend.embed(torch.zeros(1, dtype=torch.int32, device=device), backend.matrix(weight))
    assert torch.equal(found.cpu()[0], values[values.isfinite()])


@precisions(torch.float16)
@pytest.mark.parametrize("variant", ["int8-row", "q4_k+q6_k"])
def test_a_row_has_the_same_bits_in_any_batch(device, dtype, variant):
    backend = CudaBackend(device, dtype)
    matrix = backend.matrix(random_weight(variant, 32, 384))
    x = torch.randn(70, 384).to(device, dtype)
    x[1], x[68] = 1e3, torch.nan
    together = backend.linear(x, matrix)
    for row in (0, 37, 69):
        assert torch.equal(backend.linear(x[row : row + 1].clone(), matrix)[0], together[row])
