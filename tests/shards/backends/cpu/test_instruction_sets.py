"""Every build of the kernels gives the same bits. digests/check.sh does this for Arm, emulated."""

import itertools
import os
import random
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shardline_shards import _kernels
from shardline_shards.backends.cpu import CpuBackend
from tests.checkpoints import NATIVE_FAMILIES, make_checkpoint
from tests.shards.backends.cpu.cases import (
    CACHE_DTYPES,
    FIXED_FORMS,
    FORMS,
    INSTRUCTION_SETS,
    ROW_COUNTS,
    SAME_BITS,
    batch_of,
    dtype_of,
    poisoned_cache,
    qkv_width,
    random_attention,
    random_norm,
    random_weight,
)
from tests.shards.models.harness import Group

on_several_builds = pytest.mark.skipif(len(SAME_BITS) < 2, reason="no two builds to compare")
UNUSUAL = [0.0, -0.0, 1e-41, 300.0, 3e38, torch.inf, -torch.inf, torch.nan]


def bits_of(tensor):
    """All NaNs count as one; the two zeros do not."""
    if not tensor.is_floating_point():
        return tensor
    return torch.where(tensor.isnan(), torch.nan, tensor).view(torch.int32)


def assert_builds_agree(results_of):
    """`results_of(build)` yields tensors, and draws the same random numbers each time."""

    def seeded(build):
        torch.manual_seed(0)
        return [bits_of(result) for result in results_of(build)]

    *others, oldest = SAME_BITS
    expected = seeded(oldest)
    assert expected
    for build in others:
        torch.testing.assert_close(seeded(build), expected, atol=0, rtol=0)


def activations(rows, width):
    """Of many sizes. The last row of several has one unusual value."""
    x = torch.randn(rows, width) * 2.0 ** torch.randint(-8, 4, (rows, 1))
    if rows > 1:
        x[-1, torch.randint(width, ())] = UNUSUAL[rows % len(UNUSUAL)]
    return x


def test_the_builds_on_offer_are_those_that_linux_reports_flags_for():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    needs = {"avx512_vnni": avx512 | {"avx512_vnni"}, "avx512": avx512, "avx2": avx2}
    needs["neon_dotprod"] = {"asimddp"}
    expected = [build for build, needed in needs.items() if needed <= flags]
    assert [*expected, "portable"] == INSTRUCTION_SETS


@on_several_builds
@pytest.mark.parametrize("form", FORMS + FIXED_FORMS)
@pytest.mark.parametrize("gated", [False, True])
def test_packing_linear_and_embed(form, gated):
    widths = [64, 320, 1664] if form in ("4-bit", *FIXED_FORMS) else [1, 7, 129, 701]

    def results(build):
        cpu = CpuBackend(dtype_of(form), threads=2, instruction_set=build)
        for case, (outputs, inputs) in enumerate(itertools.product([1, 32, 81], widths)):
            bias = torch.randn(outputs * (1 + gated)) if case % 3 else None
            weight = random_weight(form, outputs * (1 + gated), inputs)
            matrix = cpu.matrix(weight, bias, gated=gated)
            yield matrix.held[0].view(torch.uint8)
            if matrix.is_table:
                yield cpu.embed(torch.arange(outputs + 4, dtype=torch.int32), matrix, 2)
            for rows in ROW_COUNTS:
                activation = [None, "silu", "gelu", "gelu_tanh"][(case + rows) % 4]
                yield cpu.linear(activations(rows, inputs), matrix, activation)

    assert_builds_agree(results)


@on_several_builds
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activations(activation):
    def results(build):
        cpu = CpuBackend(torch.float32, threads=1, instruction_set=build)
        any_floats = torch.randint(-(2**31), 2**31, (20_000,)).int().view(torch.float32)
        x = torch.cat([any_floats, torch.linspace(-120, 120, 20_000), torch.tensor(UNUSUAL)])
        yield cpu.linear(x[:, None], cpu.matrix(torch.ones(1, 1)), activation)

    assert_builds_agree(results)


@on_several_builds
@pytest.mark.parametrize("centered", [False, True])
def test_add_norm(centered):
    def results(build):
        cpu = CpuBackend(torch.float32, threads=2, instruction_set=build)
        for width in [*range(1, 50), 576, 2059]:
            rows = 9 + width % 8
            x, residual = activations(rows, width), torch.randn(rows, width)
            yield from cpu.add_norm(x, residual, random_norm(width, centered))

    assert_builds_agree(results)


@on_several_builds
@pytest.mark.parametrize("dtype", CACHE_DTYPES.values(), ids=CACHE_DTYPES)
def test_attention_and_its_cache(dtype):
    def results(build):
        cpu, rng = CpuBackend(torch.float32, 2, build, cache_dtype=dtype), random.Random(0)
        for size, group in itertools.product([2, 21, 48, 64, 80, 112, 256], [1, 3, 7]):
            attention = random_attention(
                2 * group,
                2,
                size,
                rotated=rng.choice([0, size // 2, size]),
                normed=rng.random() < 0.5,
                window=rng.choice([None, None, 1, 37]),
                soft_cap=rng.choice([None, None, 0.5, 50.0]),
            )
            cache, blocks = poisoned_cache(cpu, 40, attention), rng.sample(range(40), 40)
            ends = [0, 0]
            for step in range(1, 14):
                lengths = [step, rng.choice([1, 1, 2, 24])]
                spans = [(end, end + length) for end, length in zip(ends, lengths, strict=True)]
                batch = batch_of([(blocks[i::2], *span) for i, span in enumerate(spans)])
                qkv = 2 * torch.randn(sum(lengths), qkv_width(attention))
                yield cpu.attend(qkv, cache, batch, attention)
                ends = [end for _, end in spans]
            yield cache.held

    assert_builds_agree(results)


@on_several_builds
@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_whole_models(family, tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path, family)
    settings = [("bfloat16", None)]
    if family == "llama":
        settings += [("float32", None), ("float16", None), ("bfloat16", "bitsandbytes")]
        settings += [("bfloat16", "bitsandbytes-nf4"), ("float32", "bitsandbytes-fp4")]

    def results(build):
        monkeypatch.setattr(_kernels, "instruction_sets", lambda: [build])
        for dtype, quantize in settings:
            group = Group(folder, 1, "cpu", dtype, quantize=quantize)
            assert group.backends[0].instruction_set == build
            for logits in group.logits():
                assert logits.isfinite().all()
                yield logits

    assert_builds_agree(results)


# What torch, MKL, oneDNN, numpy and glibc would choose on an x86-64 from 2010.
OLD_PROCESSOR = {
    "ATEN_CPU_CAPABILITY": "default",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR",
    "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA,-AVX512F",
}


def checkpoints_to_digest(folder):
    cases = [str(make_checkpoint(folder / family, family)) for family in NATIVE_FAMILIES]
    others = "float32", "float16", "bfloat16:int4", "bfloat16:int8", "bfloat16:fp8"
    return cases + [f"{folder / 'llama'}:{each}" for each in others]


def digests_of(cases, root, build, python=(sys.executable,), **variables):
    command = [*python, "-m", "tests.shards.backends.cpu.digests.replies", build, *cases]
    output = subprocess.check_output(command, cwd=root, env=os.environ | variables, text=True)
    assert len(set(output.split()[::2])) == len(cases)
    return output.splitlines()


@pytest.mark.skipif(not SAME_BITS, reason="this processor has no FMA")
def test_replies_do_not_depend_on_what_the_libraries_run(tmp_path, pytestconfig):
    cases, root = checkpoints_to_digest(tmp_path), pytestconfig.rootpath
    cases += [f"{tmp_path / 'llama'}:bfloat16:bitsandbytes{each}" for each in ("", "-nf4", "-fp4")]
    expected = digests_of(cases, root, SAME_BITS[0])
    assert digests_of(cases, root, SAME_BITS[-1], **OLD_PROCESSOR) == expected


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.skipif("ARM_PYTHON" not in os.environ, reason="it needs an Arm Python, in ARM_PYTHON")
@pytest.mark.parametrize("build", ["portable", "neon_dotprod"])
def test_replies_are_the_same_on_arm(build, tmp_path, pytestconfig):
    cases, root = checkpoints_to_digest(tmp_path), pytestconfig.rootpath
    expected, python = digests_of(cases, root, SAME_BITS[0]), shlex.split(os.environ["ARM_PYTHON"])
    assert digests_of(cases, root, build, python) == expected
