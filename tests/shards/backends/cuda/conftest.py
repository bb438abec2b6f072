"""A test that takes `device` runs in Triton's interpreter and, under `make test-gpu`, on a GPU."""

import functools
import threading

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter as simulation
from triton.runtime.jit import JITFunction

from shardline_shards.backends.cuda import rowwise


def values(handle):
    if handle.dtype != tl.float8e4nv:
        return handle.data
    return torch.tensor(handle.data).view(torch.float8_e4m3fn).float().numpy()


def dot(a, b, sums, *_):
    """The interpreter's own calls BLAS, which rounds a row by its place in the tile."""
    first, second = (np.ascontiguousarray(values(each), sums.data.dtype) for each in (a, b))
    product = np.einsum("ik,kj->ij", first, second)
    return simulation.TensorHandle(product + sums.data, sums.dtype.scalar)


@pytest.fixture
def interpreter(monkeypatch):
    """TRITON_INTERPRET would have to be set before anything in this process imports Triton."""
    lock = threading.Lock()  # the interpreter keeps its state in globals
    interpreted = functools.cache(simulation.InterpretedFunction)

    def run(kernel, *args, **kwargs):
        with lock:
            return interpreted(kernel.fn).run(*args, **kwargs)

    def call(helper, *args, **kwargs):
        return interpreted(helper.fn).rewrite()(*args, **kwargs)

    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(JITFunction, "__call__", call)
    # Triton would patch its language at every call, which takes longer than most kernels do, and
    # work out overflow checks that it asserts only in debug mode.
    patches = [simulation._patch_lang(kernel.fn) for kernel in (rowwise._add_norm, tl.zeros)]
    monkeypatch.setattr(simulation, "_patch_lang", lambda _: simulation._LangPatchScope())
    options = simulation.InterpreterOptions(sanitize_overflow=False)
    monkeypatch.setattr(simulation.interpreter_builder, "options", options)
    monkeypatch.setattr(simulation.interpreter_builder, "create_dot", dot)
    yield torch.device("cpu")
    for patch in reversed(patches):
        patch.restore()


@pytest.fixture
def gpu():
    assert torch.cuda.is_available(), "These tests need a GPU, and a CUDA build of torch."
    return torch.device("cuda", 0)


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue(request.param)
