"""`shardline doctor`: what this machine has, and whether the fast paths work on it."""

import multiprocessing
import platform
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from multiprocessing.connection import Connection, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, get_args

import torch

from shardline_checkpoint.config import DType, KvCacheDType, ModelConfig
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats import PACKAGES
from shardline_checkpoint.host import available_memory, usable_cores
from shardline_checkpoint.packing import PLANES
from shardline_proto.flags import Device
from shardline_proto.shard_config import ShardConfig
from shardline_shards.backends.base import AnyBackend
from shardline_shards.backends.samples import LAYOUTS
from shardline_shards.collectives.base import Collectives
from shardline_shards.collectives.ranks import Ranks
from shardline_shards.hardware.base import Hardware
from shardline_shards.worker.select import MISSING_KERNELS, choose_hardware, fast_backend
from shardline_shards.worker.self_check import check, check_adapters, check_layouts, check_mixtures

_PACKAGES = ("shardline", "torch", "triton", "transformers", *PACKAGES, "grpcio")
_PATIENCE_SECONDS = 300  # with no word from any rank; a cold kernel cache takes a minute or two
_SUM_SHAPES = ((1, 4096), (256, 4096))  # one token of an 8B model, and a full batch
_GIB = 1 << 30


class Line(NamedTuple):
    text: str
    sound: bool = True


def run(world_size: int | None) -> int:
    """Prints a report, and returns 1 if anything in it failed."""
    gpus = torch.cuda.device_count()
    ranks = (gpus or 2) if world_size is None else world_size
    if ranks < 1:
        raise SetupError(f"--num-shard is {ranks}, but must be at least 1.")
    if 0 < gpus < ranks:
        raise SetupError(f"--num-shard is {ranks}, but {gpus} GPUs are visible.")
    for text in _inventory():
        print(text, flush=True)
    failures = 0
    for line in _examine_ranks("cuda" if gpus else "cpu", ranks):
        print(f"{'ok' if line.sound else 'FAILED':<7}{line.text}", flush=True)
        failures += not line.sound
    return 1 if failures else 0


def _inventory() -> Iterator[str]:
    yield f"Python {platform.python_version()} on {platform.platform()}"
    yield ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    yield f"Host: {usable_cores()} usable cores, {available_memory() / _GIB:.1f} GiB available"
    if not torch.cuda.device_count():
        yield f"No GPU is visible to torch {torch.__version__}"
        return
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    yield f"CUDA {torch.version.cuda}, NCCL {nccl}"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        memory = f"{gpu.total_memory / _GIB:.1f} GiB"
        yield f"GPU {index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}"


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "(not installed)"


def _examine_ranks(device: Device, ranks: int) -> Iterator[Line]:
    """Each rank is a process, as in a server, so that a crash or a hang can be reported."""
    context = multiprocessing.get_context("spawn")
    with TemporaryDirectory(prefix="shardline-") as folder:
        alone = ShardConfig.alone(ModelConfig(folder=Path(folder)), device)
        config = replace(alone, world_size=ranks, rendezvous=f"file://{folder}/rendezvous")
        processes = {}
        try:
            for rank in range(ranks):
                reader, writer = context.Pipe(duplex=False)
                arguments = replace(config, rank=rank), writer
                process = context.Process(target=_report, args=arguments, name=f"rank {rank}")
                process.start()
                processes[reader] = process
                writer.close()
            yield from _listen({reader: process.name for reader, process in processes.items()})
        finally:
            for process in processes.values():
                process.kill()
                process.join()


def _listen(readers: dict[Connection, str]) -> Iterator[Line]:
    while readers:
        ready = wait(list(readers), _PATIENCE_SECONDS)
        if not ready:
            yield Line(f"{', '.join(readers.values())}: silent for {_PATIENCE_SECONDS} s", False)
            return
        for reader in [reader for reader in readers if reader in ready]:
            try:
                line = reader.recv()
            except EOFError:
                yield Line(f"{readers[reader]}: died; its error, if it had one, is above", False)
                return
            if line is None:
                del readers[reader]
            else:
                yield line._replace(text=f"{readers[reader]}: {line.text}")


def _report(config: ShardConfig, pipe: Connection) -> None:
    torch.set_num_threads(1)
    hardware = choose_hardware(config)
    for line in _check_kernels(config, hardware):
        pipe.send(line)
    if config.world_size > 1:
        ranks = Ranks.join(config, hardware.device, [])
        for shape in _SUM_SHAPES:
            line = _time_sum(ranks.collectives, hardware, shape)
            if config.rank == 0 or not line.sound:
                pipe.send(line)
        ranks.meet("timed")
    pipe.send(None)


def _check_kernels(config: ShardConfig, hardware: Hardware) -> Iterator[Line]:
    def backend(dtype: str, cache: KvCacheDType = "auto") -> AnyBackend:
        own = replace(config, model=replace(config.model, kv_cache_dtype=cache))
        return fast_backend(own, hardware.device, getattr(torch, dtype))

    try:
        half = backend("float16")
    except ImportError:
        yield Line(MISSING_KERNELS[config.device], False)
        return
    trials = {dtype: check(backend(dtype)) for dtype in get_args(DType)}
    for cache in get_args(KvCacheDType)[1:]:
        trials[f"{cache} cache"] = check(backend("float16", cache))
    trials |= {"adapters": check_adapters(half), "mixtures": check_mixtures(half)}
    for bits in PLANES:  # one layout of each, since on a GPU all of them take minutes to compile
        name = next(name for name, layout in LAYOUTS.items() if layout.bits == bits)
        trials[f"{bits}-bit weights"] = check_layouts(half, {name: LAYOUTS[name]})
    for subject, findings in trials.items():
        trial, faults = f"{half.name} backend, {subject}", dict(findings)
        yield from (Line(f"{trial}: {name} {f}", False) for name, f in faults.items() if f)
        if matching := [name for name, fault in faults.items() if not fault]:
            yield Line(f"{trial}: {len(matching)} operations match the reference")


def _time_sum(collectives: Collectives, hardware: Hardware, shape: tuple[int, int]) -> Line:
    x = torch.full(shape, collectives.rank + 1.0, device=hardware.device)
    what = f"all-reduce of {x.nbytes >> 10} KiB over {collectives.name}, {collectives.size} ranks"
    if not (collectives.sum(x) == sum(range(collectives.size + 1))).all():
        return Line(f"{what}: the sum is wrong", False)
    timings, repeats = [], 10
    x.zero_()
    for _ in range(7):
        began = time.perf_counter()
        for _ in range(repeats):
            collectives.sum(x)
        hardware.mark().synchronize()
        timings.append((time.perf_counter() - began) / repeats)
    return Line(f"{what}: {statistics.median(timings) * 1e6:.0f} µs")
