import json
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

# The most that one program may have: an A100, an A10 and an H100.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
CASES = [
    ("Llama-3-8B", "bfloat16", 80),
    ("Llama-3-8B", "float16", 90),
    ("Llama-3-70B", "float16", 80),
    ("Llama-3-70B", "bfloat16", 90),
    ("Gemma", "bfloat16", 86),
    ("GPT-2", "float16", 86),
]


@pytest.fixture(scope="module")
def compiled(pytestconfig):
    def compile_some(cases):
        command = [
            sys.executable,
            "-m",
            "tests.shards.backends.cuda.compile_kernels",
            json.dumps(cases),
        ]
        output = subprocess.check_output(command, cwd=pytestconfig.rootpath)
        return dict(zip(cases, map(json.loads, output.splitlines()), strict=True))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(compile_some, [CASES[::2], CASES[1::2]])
    return first | second


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_kernel_compiles_once_and_fits_the_chip(compiled, case):
    binaries = compiled[case]
    # A norm with a residual and without; decodes split and whole. No batch adds a variant.
    counts = {"_add_norm": 2, "_activate": 1, "_store": 1, "decodes": 2, "merge": 1, "prompts": 1}
    assert Counter(binary["name"] for binary in binaries) == counts
    for binary in binaries:
        assert binary["cubin"] > 0
        assert binary["shared"] <= SHARED_BYTES[case[2]]
        assert binary["tensor_cores"] == (binary["name"] in ("decodes", "prompts"))
