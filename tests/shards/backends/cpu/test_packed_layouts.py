"""Every packed layout against the reference backend, on every build that this machine runs."""

import itertools
from dataclasses import replace

import pytest
import torch

from shardline_checkpoint.packing import PackedLayout
from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.backends.packed import Packed, stack
from shardline_shards.backends.reference import ReferenceBackend
from tests.shards.backends.cpu.cases import INSTRUCTION_SETS, SAME_BITS, batch_of, padding
from tests.shards.backends.layouts import LAYOUTS, VARIANTS, random_packed, random_weight

REFERENCE = ReferenceBackend(torch.device("cpu"), torch.float32)
# Activations are rounded to 2^-16 of a run's largest, and NF4's to 2^-12.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3}


@pytest.fixture(scope="module")
def backends():
    pairs = itertools.product(TOLERANCES, INSTRUCTION_SETS)
    return [CpuBackend(dtype, threads=2, instruction_set=build) for dtype, build in pairs]


def check_products(backends, weight, bias=None, gated=False, activation=None):
    """Close to the oracle, and the same bits in any batch and on any build."""
    x = torch.randn(53, weight.shape[1])
    expected = REFERENCE.linear(x, REFERENCE.matrix(weight, bias, gated=gated), activation)
    agreed = {}
    for cpu in backends:
        matrix = cpu.matrix(weight, bias, gated=gated)
        whole = cpu.linear(x, matrix, activation)
        tolerance = TOLERANCES[cpu.dtype] * (1 + 2 * gated)
        torch.testing.assert_close(whole, expected, atol=tolerance, rtol=tolerance)
        for rows in range(1, 14):
            assert torch.equal(cpu.linear(x[-rows:], matrix, activation), whole[-rows:]), rows
        if cpu.instruction_set in SAME_BITS:
            assert torch.equal(agreed.setdefault(cpu.dtype, whole), whole), cpu.instruction_set


@pytest.mark.parametrize("variant", VARIANTS)
def test_linear(backends, variant):
    check_products(backends, random_weight(variant, 49, 1280))
    check_products(backends, random_weight(variant, 70, 301), torch.randn(70), True, "silu")
    check_products(backends, random_weight(variant, 5, 7), torch.randn(5), False, "gelu")


@pytest.mark.parametrize("halves", [("q4_k", "q6_k"), ("gptq-desc-act",) * 2, (None, "fp8-row")])
def test_a_gated_pair_whose_halves_differ(backends, halves):
    weight = stack(random_weight(variant, 37, 256) for variant in halves)
    assert len(weight.parts) == 2
    check_products(backends, weight, torch.randn(74), True, "silu")


@pytest.mark.parametrize("variant", ["awq", "gptq-desc-act", "fp8-block", "nf4", "q5_1"])
@pytest.mark.parametrize("columns", [range(96, 400), range(200, 333), range(5, 8)])
def test_a_slice_of_the_inputs(backends, variant, columns):
    check_products(backends, random_weight(variant, 20, 512).columns(columns))


@pytest.mark.parametrize("variant", ["q4_0", "q5_0", "q6_k", "q8_0", "nvfp4"])
@pytest.mark.parametrize("code", [0, 7, 255])
def test_the_largest_products_do_not_overflow(backends, variant, code):
    weight = random_weight(variant, 16, 256)
    codes = torch.full(weight.shape, code % (1 << weight.layout.bits), dtype=torch.uint8)
    factors = {name: each for name, each in weight.tensors().items() if "codes" not in name}
    weight = Packed.from_codes(weight.layout, codes, **factors)
    for cpu, sign, rows in itertools.product(backends, (1, -1), (1, 2, 9)):
        x = torch.full((rows, 256), float(sign))
        actual = cpu.linear(x, cpu.matrix(weight))
        torch.testing.assert_close(actual, x @ weight.unpack().T, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["awq", "q4_0", "nvfp4", "fp8-row", "gptq-desc-act"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_only_its_own_row(backends, variant, value):
    weight, x = random_weight(variant, 20, 128), torch.randn(3, 128)
    x[1, 77] = value
    for cpu in backends:
        finite = cpu.linear(x, cpu.matrix(weight)).isfinite()
        assert finite.sum(dim=1).tolist() == [20, 0, 20]


@pytest.mark.parametrize("variant", VARIANTS)
def test_embed_is_exact(backends, variant):
    ids = torch.arange(60, dtype=torch.int32)
    for inputs in (320, 77):
        table = random_weight(variant, 37, inputs)
        expected = REFERENCE.embed(ids, REFERENCE.matrix(table), 10)
        for cpu in backends:
            # Unquantised parts and NF4's codebook are held in 16 bits.
            rounds = cpu.dtype != torch.float32 and variant in ("nf4", "awq+floats")
            actual = cpu.embed(ids, cpu.matrix(table), 10)
            torch.testing.assert_close(actual, expected, atol=2e-4 * rounds, rtol=0)


@pytest.mark.parametrize("values", ["float8_e4m3fn", "float8_e5m2"])
def test_every_8_bit_float_is_widened_exactly(backends, values):
    codes = torch.arange(256, dtype=torch.uint8).view(256, 1)
    weight = Packed(PackedLayout(bits=8, values=values), 1, codes, torch.ones(256, 1))
    for cpu, rows in itertools.product(backends, (1, 9)):
        actual = cpu.linear(torch.ones(rows, 1), cpu.matrix(weight))
        expected = weight.unpack().T.expand(rows, -1)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0, equal_nan=True)


def test_any_codebook_with_any_scales(backends):
    layout = replace(LAYOUTS["nf4"], group_size=32, scale_type="float16")
    check_products(backends, random_packed(layout, 40, 200))


@pytest.mark.parametrize("variant", [*LAYOUTS, "q4_k+q6_k"])
def test_a_rank_may_hold_none_of_a_matrix(backends, variant):
    for cpu, rows in itertools.product(backends, (1, 30)):
        no_outputs = cpu.matrix(random_weight(variant, 0, 64), gated=True)
        no_inputs = cpu.matrix(random_weight(variant, 5, 0), torch.arange(5.0))
        nothing = cpu.linear(torch.randn(rows, 64), no_outputs, "silu")
        assert torch.equal(cpu.linear(nothing, no_inputs), torch.arange(5.0).expand(rows, 5))


@pytest.mark.parametrize("variant", LAYOUTS)
def test_weights_stay_packed(backends, variant):
    cpu, weight = backends[-1], random_weight(variant, 256, 1024)
    assert weight.nbytes <= cpu.matrix_bytes(cpu.matrix(weight)) <= 1.03 * weight.nbytes


def test_an_input_of_a_group_that_does_not_exist_is_refused(backends):
    weight = random_weight("gptq-desc-act", 4, 32)
    with pytest.raises(ValueError, match="names a group that is not among the matrix's 5"):
        backends[0].matrix(replace(weight, group_index=weight.group_index + 1))


def test_replay_equals_plain_calls():
    cpu, calls = CpuBackend(torch.bfloat16, threads=2), []
    table = cpu.matrix(random_weight("q6_k", 50, 256))
    up = cpu.matrix(random_weight("q4_k+q6_k", 128, 256), gated=True)
    down = cpu.matrix(random_weight("three-orders", 40, 64))

    def forward(batch):
        calls.append(batch)
        return cpu.linear(cpu.linear(cpu.embed(batch.token_ids, table), up, "silu"), down)

    replayed = cpu.accelerate(forward, padding)
    batches = [batch_of([([0, 1], 0, rows)], list(range(rows))) for rows in (20, 1)]
    results = [replayed(batch).clone() for batch in batches]
    assert len(calls) == 1
    assert all(map(torch.equal, results, map(forward, batches)))
