import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.shards.backends.layouts import MIXTURES, VARIANTS

# The most that one program may have: an A100, an A10 and an H100.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
CASES = [
    ("Llama-3-8B", "bfloat16", 80),
    ("Llama-3-8B", "float16", 90, None, True),  # under --exact
    ("Llama-3-70B", "float16", 80, "float8_e4m3fn"),
    ("Llama-3-70B", "bfloat16", 90, "float8_e5m2"),
    ("Gemma", "bfloat16", 86),
    ("GPT-2", "float16", 86),
    ("gpt-oss", "bfloat16", 90),
    ("Gemma-4", "bfloat16", 80),
    ("DeepSeek-V3", "bfloat16", 90),
]
# Between them, these take every branch of the loader.
LAYOUT_CASES = [
    ("fp8-block", "bfloat16", 80),
    ("gptq-desc-act", "float16", 80),
    ("mxfp4", "bfloat16", 90),
    ("nvfp4-divided", "bfloat16", 80),
    ("q2_k", "float16", 90),
    ("q5_k", "bfloat16", 90),
]
RECURRENCE_CASES = [("Qwen3.5-27B", "bfloat16", 90), ("Granite-4", "float16", 80)]
MIXTURE_CASES = [("gpt-oss experts", "bfloat16", 80), ("DeepSeek experts", "bfloat16", 90)]
FLOAT8_CASES = [("fp8-block", "bfloat16", 90, True), ("DeepSeek experts", "float16", 89, True)]
SAMPLER_CASE = "sampler", "bfloat16", 90


def compile_all(cases, root):
    def compile_some(some):
        module = "tests.shards.backends.cuda.compile_kernels"
        output = subprocess.check_output([sys.executable, "-m", module, json.dumps(some)], cwd=root)
        return dict(zip(some, map(json.loads, output.splitlines()), strict=True))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(compile_some, [cases[::2], cases[1::2]])
    return first | second


@pytest.fixture(scope="module")
def compiled(pytestconfig):
    cases = CASES + LAYOUT_CASES + RECURRENCE_CASES + MIXTURE_CASES + FLOAT8_CASES + [SAMPLER_CASE]
    return compile_all(cases, pytestconfig.rootpath)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_kernel_compiles_once_and_fits_the_chip(compiled, case):
    binaries = compiled[case]
    names = ["_activate", "_store", "list_tasks", "decodes", "merge", "prompts"]
    names += ["_product", "_product_by_head"] if case[-1] is True else []
    # A norm with a residual and without. No batch adds a variant.
    assert Counter(binary["name"] for binary in binaries) == Counter(names, _add_norm=2)
    for binary in binaries:
        assert binary["cubin"] > 0
        assert binary["shared"] <= SHARED_BYTES[case[2]]
        assert binary["stack"] == 0
        if binary["name"] in ("decodes", "prompts", "_product"):
            assert binary["tensor_cores"]
            assert binary["pipelined"]


@pytest.mark.parametrize("case", RECURRENCE_CASES, ids=str)
def test_a_recurrence_compiles_once_and_keeps_its_state_in_registers(compiled, case):
    norms = 2 if case[0] == "Granite-4" else 1  # ranks that share a group first sum its squares
    counts = Counter(binary["name"] for binary in compiled[case])
    assert counts == {"_convolve": 1, "_scan": 1, "_gated_norm": norms}
    for binary in compiled[case]:
        assert binary["shared"] <= min(SHARED_BYTES.values())
        assert binary["stack"] == 0


@pytest.mark.parametrize("case", MIXTURE_CASES, ids=str)
def test_a_mixture_compiles_once_for_each_of_its_matrices(compiled, case):
    counts = Counter(binary["name"] for binary in compiled[case])
    assert counts.pop("_grouped_product") == 2
    assert set(counts.values()) == {1}
    for binary in compiled[case]:
        assert binary["shared"] <= min(SHARED_BYTES.values())
        assert binary["stack"] == 0
        assert binary["tensor_cores"] == binary["name"].endswith("_product")


@pytest.mark.parametrize("case", FLOAT8_CASES, ids=str)
def test_fp8_weights_go_to_fp8_tensor_cores(compiled, case):
    products = [binary for binary in compiled[case] if binary["float8"]]
    assert len(products) == 2  # for few rows and for many, or for an expert's two matrices
    for binary in products:
        assert binary["pipelined"]
        assert binary["shared"] <= min(SHARED_BYTES.values())
        assert binary["stack"] == 0


def test_the_sampler_compiles_once_for_a_vocabulary(compiled):
    counts = Counter(binary["name"] for binary in compiled[SAMPLER_CASE])
    assert counts == {"_softmax": 2, "_total": 2, "_threshold": 1}
    assert {binary["stack"] for binary in compiled[SAMPLER_CASE]} == {0}


def check_layout(case, binaries):
    parts = len(set(MIXTURES.get(case[0], [None])))
    counts = Counter(binary["name"] for binary in binaries)
    assert counts == {"_product": parts, "_look_up": parts}, case  # no batch adds a variant
    for binary in binaries:
        assert binary["shared"] <= min(SHARED_BYTES.values()), case
        assert binary["stack"] == 0, case
        assert binary["tensor_cores"] == (binary["name"] == "_product"), case


@pytest.mark.parametrize("case", LAYOUT_CASES, ids=str)
def test_a_packed_product_uses_tensor_cores_and_spills_nothing(compiled, case):
    check_layout(case, compiled[case])


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_every_layout_compiles_so(pytestconfig):
    cases = [(name, *target) for name in VARIANTS for target in [("bfloat16", 80), ("float16", 90)]]
    for case, binaries in compile_all(cases, pytestconfig.rootpath).items():
        check_layout(case, binaries)
