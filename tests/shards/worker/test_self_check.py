import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats import QUANTIZED
from shardline_checkpoint.formats.base import FLOATS
from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.backends.packed import Packed
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.collectives.base import Alone
from shardline_shards.collectives.ranks import Ranks
from shardline_shards.hardware.cpu import Cpu
from shardline_shards.worker import doctor, select
from shardline_shards.worker.self_check import (
    _OPERATIONS,
    check,
    check_adapters,
    check_mixtures,
    operations_in,
)
from tests.shards.worker.harness import shard_config

CPU = torch.device("cpu")

ATTENTIONS = ["attention", "windowed attention", "attention with sinks", "latent attention"]


def faults(backend):
    return {operation: fault for operation, fault in check(backend) if fault}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_cpu_backend_passes(dtype):
    assert faults(CpuBackend(dtype, threads=1)) == {}


class IgnoresWindows(ReferenceBackend):
    def attend(self, qkv, cache, batch, attention):
        return super().attend(qkv, cache, batch, replace(attention, window=None))


class ForgetsOldKeys(ReferenceBackend):
    def attend(self, qkv, cache, batch, attention):
        window = attention.window or (512 if batch.max_query_length == 1 else None)
        return super().attend(qkv, cache, batch, replace(attention, window=window))


class ForgetsItsState(ReferenceBackend):
    def recur(self, x, pools, batch, cache_group, layer):
        if layer.delta_rule and batch.max_query_length == 1:
            pools[1].zero_()
        return super().recur(x, pools, batch, cache_group, layer)


class DoublesItsSquares(ReferenceBackend):
    def group_squares(self, y, x, norm):
        return super().group_squares(y, x, norm) * 2


class LeavesNan(ReferenceBackend):
    def embed(self, ids, table, first_id=0):
        return super().embed(ids, table, first_id).index_fill_(0, torch.tensor([0]), math.nan)


class DoesNotCompile(ReferenceBackend):
    name = "cpu"

    def add_norm(self, x, residual, norm):
        raise RuntimeError("at 3:4:\n    source\nout of shared memory")


@pytest.mark.parametrize(
    ("broken", "operation", "fault"),
    [
        (IgnoresWindows, "windowed attention", "is off by"),
        (ForgetsOldKeys, "attention", "is off by"),
        (ForgetsItsState, "gated delta-net", "is off by"),
        (DoublesItsSquares, "Mamba-2", "is off by"),
        (LeavesNan, "embedding", "is off by nan"),
        (DoesNotCompile, "norm", "raised RuntimeError: out of shared memory"),
    ],
)
def test_a_fault_is_found_in_its_operation_alone(broken, operation, fault):
    found = faults(broken(CPU, torch.bfloat16))
    others = ATTENTIONS[2:] if broken is IgnoresWindows else []  # their samples have windows too
    assert list(found) == [operation, *others]
    assert found[operation].startswith(fault)


class ForgetsZeroPoints(ReferenceBackend):
    def matrix(self, weight, bias=None, *, gated=False):
        if isinstance(weight, Packed):
            weight = replace(weight, layout=replace(weight.layout, zero=0))
        return super().matrix(weight, bias, gated=gated)


@pytest.mark.parametrize(
    ("form", "wrong"),
    [
        (QUANTIZED["bitsandbytes"], ["bitsandbytes product"]),
        (QUANTIZED["fp8"], []),
        (replace(QUANTIZED["fp8"], head=QUANTIZED["int8"]), ["int8 product", "int8 lookup"]),
    ],
)
def test_the_layouts_of_the_model_are_checked(form, wrong):
    assert [name for name, f in check(ForgetsZeroPoints(CPU, torch.bfloat16), form) if f] == wrong


class IsATenthOff(CpuBackend):
    def linear(self, x, matrix, activation=None):
        return super().linear(x, matrix, activation) * 1.1


def test_8_bit_activations_pass_and_hide_no_fault():
    def found(backend):
        return dict(check(backend(torch.float16, 1, int8_activations=True), QUANTIZED["int4"]))

    assert not any(found(CpuBackend).values())
    assert found(IsATenthOff)["int4 product"].startswith("is off by 0.1")


class KeepsAWideCache(ReferenceBackend):
    def cache(self, *shape):
        return ReferenceBackend(CPU, self.dtype).cache(*shape)


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_the_type_of_the_cache_is_checked(kind):
    assert faults(ReferenceBackend(CPU, torch.float16, kind)) == {}
    assert list(faults(KeepsAWideCache(CPU, torch.float16, kind))) == [
        *ATTENTIONS[:2],
        "attention over spans",
        *ATTENTIONS[2:],
    ]


def test_when_one_rank_fails_every_rank_falls_back(tmp_path, monkeypatch):
    def fast_backend(config, device, dtype, _):
        return DoesNotCompile(device, dtype) if config.rank else CpuBackend(dtype, threads=1)

    def choose(rank):
        config, fallbacks = shard_config(tmp_path, tmp_path, rank, 2, backend="auto"), []
        group = Ranks.join(config, CPU, fallbacks)
        backend = select.choose_backend(config, CPU, torch.float32, FLOATS, group, fallbacks)
        return backend.name, fallbacks, group

    monkeypatch.setattr(select, "fast_backend", fast_backend)
    with ThreadPoolExecutor(2) as pool:
        for name, [fallback], _ in list(pool.map(choose, range(2))):
            assert name == "reference"
            assert "The cpu backend failed its self-check on rank 1: norm raised" in fallback


def test_a_kernel_that_fails_costs_only_its_operation(tmp_path, monkeypatch):
    class OneBadKernel(DoesNotCompile):
        give_up, _has_float8 = CudaBackend.give_up, False

    monkeypatch.setattr(select, "fast_backend", lambda _, *parts: OneBadKernel(*parts[:2]))
    config, fallbacks = shard_config(tmp_path, tmp_path, backend="auto"), []
    backend = select.choose_backend(config, CPU, torch.float32, FLOATS, Ranks(Alone()), fallbacks)
    assert isinstance(backend, OneBadKernel)
    assert faults(backend) == {}
    assert fallbacks[0].startswith("These operations run in plain torch: add_norm. The cpu backend")


def test_every_finding_names_its_operations():
    backend, form = (
        ReferenceBackend(CPU, torch.float32),
        replace(QUANTIZED["fp8"], head=QUANTIZED["int8"]),
    )
    for name, _ in (*check(backend, form), *check_mixtures(backend), *check_adapters(backend)):
        assert all(hasattr(backend, operation) for operation in operations_in(name))


@pytest.mark.parametrize(
    ("asked", "capturable", "sizes"),
    [(None, True, select.GRAPH_SIZES), ((3,), True, (3,)), ((3,), False, ())],
)
def test_which_graphs_are_captured(asked, capturable, sizes, tmp_path):
    collectives, fallbacks = Alone(), []
    collectives.capturable = capturable
    config = shard_config(tmp_path, tmp_path, device="cuda", cuda_graphs=asked)
    assert select._graph_sizes(config, Ranks(collectives), fallbacks) == sizes
    assert len(fallbacks) == (not capturable)


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_doctor_checks_every_rank_and_times_a_sum(kind, capsys, monkeypatch):
    if kind == "cpu":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert doctor.run(None) == 0
    report, ranks = capsys.readouterr().out, torch.cuda.device_count() or 2
    assert f"torch {torch.__version__.split('+')[0]}" in report
    assert f"rank {ranks - 1}: {kind} backend, 5-bit weights: 2 operations match" in report
    assert f"fp8_e5m2 cache: {len(_OPERATIONS)} operations match" in report
    assert report.count("all-reduce of") == (2 if ranks > 1 else 0)


def test_doctor_reports_faults(tmp_path, monkeypatch):
    class Doubling(Alone):
        def sum(self, x):
            return 2 * x

    assert not doctor._time_sum(Doubling(), Cpu(), (1, 8)).sound
    monkeypatch.setattr(doctor, "fast_backend", lambda _, *parts: DoesNotCompile(*parts))
    line = next(doctor._check_kernels(shard_config(tmp_path, tmp_path), Cpu()))
    assert (line.sound, "norm raised" in line.text) == (False, True)
    monkeypatch.setattr(doctor, "_examine_ranks", lambda *_: [line])
    assert doctor.run(1) == 1
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(SetupError, match="is 3, but 2 GPUs"):
        doctor.run(3)
