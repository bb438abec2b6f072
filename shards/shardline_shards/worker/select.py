"""Chooses the device and the backend, once."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.gpu_memory import GRAPH_SIZES
from shardline_proto.shard_config import ShardConfig
from shardline_shards.backends.base import AnyBackend
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.collectives.ranks import Ranks
from shardline_shards.hardware.base import Hardware
from shardline_shards.hardware.cpu import Cpu
from shardline_shards.hardware.cuda import Cuda
from shardline_shards.worker.self_check import check, check_adapters, check_mixtures, operations_in

log = logging.getLogger(__name__)

MISSING_KERNELS = {
    "cpu": "The C++ kernels are not built. Install a C++ compiler, then install Shardline again.",
    "cuda": "Triton is not installed. It comes with the CUDA builds of torch.",
}
_CACHE_DTYPES = {"auto": None, "fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_FP8_TENSOR_CORES = (8, 9)  # Ada, Hopper and later
_HOPPER = (9, 0)
_PLAIN = "The model runs in plain torch, several times slower."


def choose_hardware(config: ShardConfig) -> Hardware:
    if config.device == "cuda":
        return Cuda(config.local.rank, config.local.ranks, config.cuda_memory_fraction)
    return Cpu(config.local.ranks * config.num_replicas)


def choose_backend(
    config: ShardConfig,
    device: torch.device,
    dtype: torch.dtype,
    form: WeightFormat,
    ranks: Ranks,
    fallbacks: list[str],
    has_experts: bool = False,
) -> AnyBackend:
    """The same choice on every rank. Appends to `fallbacks` why it is not the fastest."""
    plain = ReferenceBackend(device, dtype, _cache_dtype(config))
    if config.backend == "reference":
        return plain
    if config.backend not in ("auto", config.device):
        raise SetupError(f"--backend {config.backend} cannot run on --device {config.device}.")
    graph_sizes = _graph_sizes(config, ranks, fallbacks)
    try:
        backend = fast_backend(config, device, dtype, graph_sizes)
    except ImportError as error:
        if config.backend != "auto":
            missing = MISSING_KERNELS[config.device]
            raise SetupError(f"--backend {config.backend} needs kernels. {missing}") from error
        backend = plain
    if not all(ranks.meet("built", "" if backend is plain else backend.name)):
        fallbacks.append(f"{_PLAIN} {MISSING_KERNELS[config.device]}")
        return plain

    def faults_of_ranks(occasion: str) -> list[dict[str, str]]:
        own = _self_check(backend, form, config, has_experts)
        return [json.loads(word) for word in ranks.meet(occasion, json.dumps(own))]

    changes: list[str] = []
    while any(found := faults_of_ranks(f"checked {len(changes)}")):
        rank = next(rank for rank, own in enumerate(found) if own)
        faults = "; ".join(f"{name} {fault}" for name, fault in found[rank].items())
        problem = f"The {backend.name} backend failed its self-check on rank {rank}: {faults}."
        failed = sorted({each for own in found for name in own for each in operations_in(name)})
        change = backend.give_up(failed)
        if not all(ranks.meet(f"changed {len(changes)}", change or "")):  # cards may differ
            fallbacks.append(f"{_PLAIN} {problem}")
            return plain
        changes.append(f"{change} {problem}")
    fallbacks += changes
    return backend


def fast_backend(
    config: ShardConfig, device: torch.device, dtype: torch.dtype, graph_sizes: tuple[int, ...] = ()
) -> AnyBackend:
    """Raises ImportError if the device's kernels are missing."""
    if config.device == "cuda":
        from shardline_shards.backends.cuda.backend import CudaBackend

        card = torch.cuda.get_device_capability(device)
        return CudaBackend(
            device,
            dtype,
            graph_sizes,
            cache_dtype=_cache_dtype(config),
            exact=config.exact,
            float8=config.fp8_activations and dtype != torch.float32 and card >= _FP8_TENSOR_CORES,
            # On a card that its build lacks, FlashAttention 3 ends the process.
            tries_flash=card == _HOPPER and not config.exact,
        )
    from shardline_shards.backends.cpu import CpuBackend

    backend = CpuBackend(
        dtype,
        config.thread_count,
        cache_dtype=_cache_dtype(config),
        int8_activations=config.int8_activations,
    )
    log.info("CPU kernels: %s, threads: %d.", backend.instruction_set, backend.threads)
    return backend


@contextmanager
def share_cores(config: ShardConfig, backend: AnyBackend) -> Iterator[None]:
    """torch has this rank's cores while the model loads, and keeps them only if it runs it.

    Its idle threads spin, which would take the cores from the kernels' threads.
    """
    torch.set_num_threads(config.thread_count)
    yield
    if backend.name != ReferenceBackend.name:
        torch.set_num_threads(1)


def _cache_dtype(config: ShardConfig) -> torch.dtype | None:
    return _CACHE_DTYPES[config.model.kv_cache_dtype]


def _self_check(
    backend: AnyBackend, form: WeightFormat, config: ShardConfig, has_experts: bool
) -> dict[str, str]:
    torch.set_num_threads(1)
    findings = [*check(backend, form)]
    findings += check_mixtures(backend, form) if has_experts else ()
    findings += check_adapters(backend) if config.model.takes_adapters else ()
    return {name: fault for name, fault in findings if fault}


def _graph_sizes(config: ShardConfig, ranks: Ranks, fallbacks: list[str]) -> tuple[int, ...]:
    sizes = GRAPH_SIZES if config.cuda_graphs is None else config.cuda_graphs
    if config.device == "cuda" and sizes and not ranks.collectives.capturable:
        fallbacks.append(f"CUDA graphs are off: they cannot hold {ranks.collectives.name}'s sums.")
        return ()
    return sizes
