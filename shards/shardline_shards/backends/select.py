"""Chooses the device and the backend, once."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardline_shards.backends.base import AnyBackend
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.collectives.group import Group
from shardline_shards.config import ShardConfig
from shardline_shards.errors import SetupError
from shardline_shards.hardware.base import Hardware
from shardline_shards.hardware.cpu import Cpu
from shardline_shards.hardware.cuda import Cuda
from shardline_shards.hardware.host import usable_cores


def choose_hardware(config: ShardConfig) -> Hardware:
    if config.device == "cuda":
        return Cuda(config.rank, config.cuda_memory_fraction)
    return Cpu(config.world_size)


def choose_backend(
    config: ShardConfig,
    device: torch.device,
    dtype: torch.dtype,
    group: Group,
    fallbacks: list[str],
) -> AnyBackend:
    """Appends to `fallbacks` if it has to settle for the reference backend."""
    if config.backend == "reference":
        return ReferenceBackend(device, dtype)
    if config.backend not in ("auto", config.device):
        raise SetupError(f"--backend {config.backend} cannot run on --device {config.device}.")
    try:
        from shardline_shards.backends.cpu import CpuBackend
    except ImportError as error:
        if config.backend != "auto":
            raise SetupError(f"--backend cpu needs the C++ kernels: {error}") from error
        fallbacks.append(
            "The C++ kernels are not built, so the model runs in plain torch, several times "
            "slower. Install a C++ compiler, then install Shardline again."
        )
        return ReferenceBackend(device, dtype)
    return CpuBackend(dtype, config.rank, config.world_size, config.threads)


@contextmanager
def share_cores(config: ShardConfig, backend: AnyBackend) -> Iterator[None]:
    """torch has this rank's cores while the model loads, and keeps them only if it runs it.

    Its idle threads spin, which would take the cores from the kernels' threads.
    """
    torch.set_num_threads(config.threads or max(usable_cores() // config.world_size, 1))
    yield
    if not isinstance(backend, ReferenceBackend):
        torch.set_num_threads(1)
