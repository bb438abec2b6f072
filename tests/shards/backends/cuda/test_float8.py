"""FP8 weights on FP8 tensor cores, against torch's own rounding and float64."""

import pytest
import torch

from shardline_checkpoint.formats import QUANTIZED
from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.worker.self_check import check_layouts, check_mixtures
from tests.shards.backends.cuda.comparison import assert_close
from tests.shards.backends.layouts import LAYOUTS, random_weight
from tests.shards.backends.mixture_cases import mixed, random_experts, random_rows


@pytest.fixture
def backend(device):
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        pytest.skip("this card has no FP8 tensor cores")
    torch.manual_seed(0)
    return CudaBackend(device, torch.float16, float8=True)


def as_rounded(x):
    tiles = x.float().split(128, 1)
    scales = [tile.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448 for tile in tiles]
    pairs = zip(tiles, scales, strict=True)
    return torch.cat([(t / s).to(torch.float8_e4m3fn).double() * s for t, s in pairs], 1)


@pytest.mark.parametrize("variant", ["fp8-row", "fp8-block"])
@pytest.mark.parametrize(("rows", "inputs"), [(3, 291), (70, 1152)])
def test_a_product_is_that_of_the_rounded_activations(backend, variant, rows, inputs):
    x, weight, bias = (
        torch.randn(rows, inputs).half(),
        random_weight(variant, 38, inputs),
        torch.randn(38),
    )
    x[1, 200], x[2] = 60, 0  # an outlier, and a row with no scale
    found = backend.linear(x.to(backend.device), backend.matrix(weight, bias))
    assert_close(found, (as_rounded(x) @ weight.unpack().double().T + bias).half())


def test_nan_and_infinity_stay_in_their_rows_and_are_not_hidden(backend):
    x, matrix = (
        torch.randn(4, 256).half().to(backend.device),
        backend.matrix(random_weight("fp8-row", 8, 256)),
    )
    alone = backend.linear(x[3:].clone(), matrix)
    x[0, 5], x[2, 130] = torch.nan, torch.inf
    found = backend.linear(x, matrix)
    assert found.isnan().all(1).tolist() == [True, False, True, False]
    assert torch.equal(found[3:], alone)


def test_other_8_bit_floats_are_widened(backend):
    x, weight = torch.randn(3, 256).half(), random_weight("fp8-e5m2", 8, 256)
    found = backend.linear(x.to(backend.device), backend.matrix(weight))
    assert_close(found, (x.float() @ weight.unpack().T).half())


def test_it_passes_the_self_check_and_else_gives_way_to_the_widening_kernel(backend):
    layouts = {"fp8-block": LAYOUTS["fp8-block"]}
    assert not any(fault for _, fault in check_layouts(backend, layouts))
    if backend.device.type == "cuda":  # it takes the interpreter a minute
        assert not any(fault for _, fault in check_mixtures(backend, QUANTIZED["fp8"]))
    assert backend.give_up(["linear"]).startswith("FP8 weights are widened")
    assert not backend.rounds_activations_to(LAYOUTS["fp8-block"])
    assert backend.give_up(["linear"]).startswith("These operations run in plain torch")
    assert backend.give_up(["linear"]) is None


def test_experts_round_before_each_product(backend):
    weights, (x, routes) = random_experts("fp8-block"), random_rows(5)
    expected = torch.zeros(x.shape, dtype=torch.float64)
    for number, (up, down) in enumerate(weights):
        gate, value = (as_rounded(x.half()) @ up.unpack().double().T).half().float().chunk(2, 1)
        hidden = as_rounded((torch.nn.functional.silu(gate) * value).half())
        share = (routes.weights * (routes.experts == number)).sum(1, keepdim=True)
        expected += share * (hidden @ down.unpack().double().T)
    assert_close(mixed(backend, weights, x, routes), expected.half())
