"""Products whose activations are rounded to 8 bits, on every build that has them."""

import itertools

import pytest
import torch
from gguf import GGMLQuantizationType, quants

from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.backends.packed import Packed
from tests.shards.backends.cpu.cases import SAME_BITS
from tests.shards.backends.layouts import LAYOUTS, random_weight

PRECISE = ["nf4", "int8-row", "fp8-row", "fp8-block", "fp8-e5m2", "gptq-8", "q8_0"]
COARSE = [name for name in LAYOUTS if name not in PRECISE]


@pytest.fixture(scope="module")
def backends():
    builds = SAME_BITS or pytest.skip("no build for this processor has fixed point")
    return [CpuBackend(torch.bfloat16, 2, build, int8_activations=True) for build in builds]


def product(cpu, x, weight):
    return cpu.linear(x, cpu.matrix(weight))


@pytest.mark.parametrize("name", ["q4_0", "q5_1", "q4_k", "awq", "mxfp4"])
def test_activations_are_rounded_as_in_ggml(backends, name):
    """ggml then rounds each scale to float16, which these survive."""
    blocks = torch.rand(7, 16, 32) * 254 - 127
    blocks[..., 5] = -127
    x = (blocks * torch.randint(1, 2048, (7, 16, 1)) / 2**16).flatten(1)
    kind = GGMLQuantizationType.Q8_0
    rounded = torch.from_numpy(quants.dequantize(quants.quantize(x.numpy(), kind), kind))
    weight = random_weight(name, 49, 512)
    expected = rounded @ weight.unpack().T
    assert (expected - x @ weight.unpack().T).abs().max() > 2e-3
    for cpu in backends:
        torch.testing.assert_close(product(cpu, x, weight), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("name", COARSE)
@pytest.mark.parametrize("shape", [(49, 1280), (70, 301), (5, 7), (0, 64), (5, 0)])
def test_activations_of_one_size_lose_nothing(backends, name, shape):
    weight = random_weight(name, *shape)
    x = torch.randint(-1, 2, (11, shape[1])) * torch.rand(11, 1)
    expected = x @ weight.unpack().T
    for cpu in backends:
        torch.testing.assert_close(product(cpu, x, weight), expected, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("name", COARSE)
def test_a_row_has_the_same_bits_in_any_batch_and_build(backends, name):
    weight, x = random_weight(name, 49, 700), torch.randn(115, 700)
    whole = product(backends[0], x, weight)
    error = (whole - x @ weight.unpack().T).norm() / whole.norm()
    assert 0.002 < error < 0.008  # a step is 1/127 of about two deviations, over the root of 12
    for cpu in backends:
        matrix = cpu.matrix(weight)
        for rows in (*range(1, 18), 115):
            assert torch.equal(cpu.linear(x[-rows:], matrix), whole[-rows:]), rows


@pytest.mark.parametrize("name", ["q2_k", "q3_k", "awq", "q5_k", "q6_k", "mxfp4", "searched-int4"])
def test_the_largest_products_do_not_overflow(backends, name):
    weight = random_weight(name, 64, 256)
    codes = torch.arange(64, dtype=torch.uint8)[:, None].repeat(1, 256) % (1 << weight.layout.bits)
    factors = {key: each for key, each in weight.tensors().items() if "codes" not in key}
    weight = Packed.from_codes(weight.layout, codes, **factors)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    expected = x @ weight.unpack().T
    for cpu in backends:
        torch.testing.assert_close(product(cpu, x, weight), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["q4_0", "q6_k", "gptq-desc-act"])
def test_an_input_that_is_not_finite_spoils_only_its_own_row(backends, name):
    weight, x = random_weight(name, 20, 128), torch.randn(3, 128)
    for cpu, value in itertools.product(backends, (torch.nan, torch.inf)):
        x[1, 77] = value
        assert product(cpu, x, weight).isfinite().sum(dim=1).tolist() == [20, 0, 20]


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.bfloat16) for name in PRECISE), ("q4_0", torch.float32)]
)
def test_precise_weights_and_float32_are_left_alone(name, dtype):
    weight, x = random_weight(name, 20, 128), torch.randn(3, 128)
    plain, rounding = (CpuBackend(dtype, 1, int8_activations=each) for each in (False, True))
    assert torch.equal(product(rounding, x, weight), product(plain, x, weight))
    assert not rounding.rounds_activations_to(weight.layout)
