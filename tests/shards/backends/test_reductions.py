"""The sampler's reductions on every backend, against float64 and exact fractions."""

import math
from fractions import Fraction

import pytest
import torch

from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.backends.cuda import reductions as kernels
from shardline_shards.backends.reductions import Reductions
from tests.shards.backends.cpu.cases import INSTRUCTION_SETS
from tests.shards.backends.cuda.conftest import gpu, interpreter  # noqa: F401

PLACES = ["reference", *INSTRUCTION_SETS, "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=PLACES)
def run(request, monkeypatch):
    torch.manual_seed(0)
    device, reductions = "cpu", Reductions()
    if request.param in INSTRUCTION_SETS:
        reductions = CpuBackend(torch.float32, 2, request.param).reductions
    elif request.param != "reference":
        device, reductions = request.getfixturevalue(request.param), kernels.CudaReductions()
    return lambda name, *tensors: getattr(reductions, name)(*(x.to(device) for x in tensors)).cpu()


@pytest.mark.parametrize("width", [1, 7, 256, 50_257])
def test_softmax_and_total(run, width):
    x = torch.randn(3, width) * torch.tensor([[0.1], [4], [1e4]])
    x[1, 1::3] = -math.inf
    for name in ("softmax", "log_softmax"):
        expected = getattr(x.double(), name)(-1).float()
        torch.testing.assert_close(run(name, x), expected, atol=1e-30, rtol=1e-5)
    groups = x.abs().clamp(max=9).view(3, 1, width)
    expected = groups.double().sum(-1).float()
    torch.testing.assert_close(run("total", groups), expected, atol=0, rtol=1e-6)


def first_to_reach(merits, weights, share):
    held, goal = 0, sum(map(Fraction, weights)) * Fraction(share)
    for merit, weight in sorted(zip(merits, weights, strict=True), reverse=True):  # noqa: B007
        held += Fraction(weight)
        if held and held >= goal:
            break
    return merit


@pytest.mark.parametrize("width", [1, 300, 5000])
@pytest.mark.parametrize("kind", ["weights", "ties", "either sign", "neighbouring floats"])
def test_threshold(run, width, kind):
    shares = torch.tensor([[0], [0.5], [0.9], [0.9999]])
    weights = (torch.randn(4, width) * 3).softmax(-1)
    merits = {
        "weights": weights,
        "ties": weights.log().round(),
        "either sign": torch.randn(4, width),
        "neighbouring floats": 1 + torch.randint(3000, (4, width)) * 2.0**-23,
    }[kind]
    weights[:, 1::5] = 0  # as an earlier filter leaves them
    expected = list(map(first_to_reach, merits.tolist(), weights.tolist(), shares[:, 0].tolist()))
    assert run("threshold", merits, weights, shares)[:, 0].tolist() == expected


def test_a_row_of_nan_harms_no_other(run):
    weights, shares = torch.randn(3, 300).softmax(-1), torch.full((3, 1), 0.5)
    expected = run("threshold", weights, weights, shares)[::2]
    weights[1] = math.nan
    assert torch.equal(run("threshold", weights, weights, shares)[::2], expected)
    assert run("softmax", weights).isnan().any(-1).tolist() == [False, True, False]
