"""Products in 16-bit integers, against float64, on every build that this machine runs."""

import itertools

import pytest
import torch

from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.backends.packed import Packed, dequantize
from tests.shards.backends.cpu.cases import FIXED_FORMS, INSTRUCTION_SETS, ROW_COUNTS, random_weight
from tests.shards.backends.layouts import LAYOUTS

on_each_form = pytest.mark.parametrize("form", FIXED_FORMS)


@pytest.fixture(params=INSTRUCTION_SETS)
def cpu(request):
    backend = CpuBackend(torch.bfloat16, threads=2, instruction_set=request.param)
    if not backend._kernels.has_fixed_point:
        pytest.skip("this build has no fixed point")
    return backend


def values_of(weight):
    return (dequantize(weight) if isinstance(weight, Packed) else weight.bfloat16()).double()


@on_each_form
@pytest.mark.parametrize("size", [1e-18, 1, 1e18])
def test_without_outliers_the_error_is_below_that_of_float16_activations(cpu, form, size):
    weight, x = random_weight(form, 256, 576), torch.randn(64, 576)
    exact = x.double() @ values_of(weight).T
    rounded = x.half().double() @ values_of(weight).T
    ours = cpu.linear(x * size, cpu.matrix(weight)).double() / size
    assert (ours - exact).norm() < (rounded - exact).norm()


@on_each_form
@pytest.mark.parametrize("gated", [False, True])
def test_every_shape_of_tile(cpu, form, gated):
    for outputs, inputs in itertools.product([1, 15, 32, 81], [64, 192, 1664]):
        weight = random_weight(form, outputs * (1 + gated), inputs)
        bias = torch.randn(outputs * (1 + gated))
        matrix = cpu.matrix(weight, bias, gated=gated)
        for rows in ROW_COUNTS:
            x = torch.randn(rows, inputs)
            sums = x.double() @ values_of(weight).T + bias
            expected = sums[:, :outputs] * sums[:, outputs:] if gated else sums
            # Each sum is of unit size, and so may be off by float16's epsilon.
            weights = sums.abs().view(rows, 2, outputs).sum(1) if gated else 1
            error = (cpu.linear(x, matrix) - expected).abs()
            assert (error <= torch.finfo(torch.float16).eps * weights).all()


@pytest.mark.parametrize(("outlier", "share"), [(1, 2**-12), (300, 2**-16), (3000, 2**-16)])
def test_an_activation_is_rounded_by_a_share_of_its_blocks_largest(cpu, outlier, share):
    x = torch.randn(200, 128)
    x[:, 5] = outlier
    error = (cpu.linear(x, cpu.matrix(torch.eye(128))) - x).abs().view(200, 2, 64).amax(-1)
    largest = x.abs().view(200, 2, 64).amax(-1)
    assert (error[:, 0] <= 1.01 * share * largest[:, 0]).all()
    assert (error[:, 1] <= 2**-12 * largest[:, 1]).all()


def test_only_the_smallest_weights_of_a_block_are_rounded(cpu):
    weight = torch.randn(4200, 256) * 2.0 ** torch.randint(-100, 100, (4200, 1))  # several slabs
    weight *= 2.0 ** torch.randint(-12, 1, weight.shape)
    weight[::7, ::3] = weight[5] = 0
    matrix = cpu.matrix(weight)
    assert cpu.matrix_bytes(matrix) < 1.55 * weight.numel()
    given = weight.bfloat16().float().view(-1, 64)
    held = cpu.embed(torch.arange(4200, dtype=torch.int32), matrix).view(-1, 64)
    largest = given.abs().amax(1, keepdim=True)
    assert (held == given)[given.abs() >= largest / 64].all()
    assert ((held - given).abs() <= largest * 2**-14).all()


@pytest.mark.parametrize("count", [1, 4, 5, 63, 64])
def test_the_largest_sums_do_not_overflow(cpu, count):
    x = torch.zeros(2, 64)
    x[0, :count], x[1, :count] = 1, -1
    codes = torch.zeros(16, 32, dtype=torch.uint8)
    # Outputs a and a + 8 are summed together, so they have every pair of signs.
    largest = 255 * torch.tensor([1.0, 1, -1, -1] * 2 + [1, -1] * 4)[:, None]
    for weight in (
        largest.expand(16, 64),
        Packed(LAYOUTS["nf4"], 64, codes, largest, codebook=torch.ones(16)),
    ):
        expected = x.sum(1, keepdim=True) * largest.T
        torch.testing.assert_close(cpu.linear(x, cpu.matrix(weight)), expected, atol=0, rtol=2**-11)


@on_each_form
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_activation_spoils_its_own_row_alone(cpu, form, bad):
    matrix, x = cpu.matrix(random_weight(form, 40, 128)), torch.randn(3, 128)
    x[2] = 0
    before = cpu.linear(x, matrix)
    x[1, 77] = bad
    after = cpu.linear(x, matrix)
    assert not after[1].isfinite().any()
    assert torch.equal(after[0], before[0]) and not after[2].any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_weight_is_not_hidden(cpu, bad):
    weight = torch.randn(20, 128)
    weight[3, 70] = bad
    finite = cpu.linear(torch.randn(1, 128), cpu.matrix(weight))[0].isfinite()
    assert finite.tolist() == [output != 3 for output in range(20)]
