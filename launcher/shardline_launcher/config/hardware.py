"""Which devices the ranks get, found without importing torch."""

import ctypes
import logging
import runpy
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

from shardline_checkpoint.errors import SetupError
from shardline_proto.flags import Device, ShardFlags

log = logging.getLogger(__name__)

DEVICE_FILES = Path("/dev")
_OR_THE_CPU = "To serve without it, give --device cpu."


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES takes it
    name: str
    memory: int | None  # bytes; unknown for a part of a card


@dataclass(frozen=True)
class Placement:
    device: Device
    world_size: int
    replicas: int
    gpus: tuple[Gpu, ...]  # every visible one; ranks take them in order
    ranks_here: range | None = None  # under torchrun, where other hosts may have the rest

    def runs_cpu_backend(self, flags: ShardFlags) -> bool:
        """Only a shard finds out whether its kernels work, so this assumes the best."""
        return self.device == "cpu" and flags.backend != "reference"

    def gpus_of(self, replica: int) -> tuple[Gpu, ...]:
        return self.gpus[replica * self.world_size : (replica + 1) * self.world_size]


ELSEWHERE = Placement("cpu", world_size=1, replicas=0, gpus=())  # a router has no ranks here


def installed_gpus() -> dict[str, Gpu]:
    """By index. A container sees only the cards that NVIDIA_VISIBLE_DEVICES gave it.

    Raises SetupError if there is a card that cannot be asked.
    """
    query = ["--query-gpu=index,uuid,memory.total,name", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(
            ["nvidia-smi", *query], capture_output=True, text=True, check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        if not (cards := sorted(DEVICE_FILES.glob("nvidia[0-9]*"))):
            return {}
        said = str(getattr(error, "stdout", None) or error).strip().partition("\n")[0]
        raise SetupError(
            f"{cards[0]} is a GPU, but nvidia-smi failed: {said}. Mend the driver, or put its "
            f"programs on PATH (on GKE, /usr/local/nvidia/bin). {_OR_THE_CPU}"
        ) from None
    rows = (line.split(", ", 3) for line in listing.splitlines() if line.count(", ") >= 3)
    return {
        index: Gpu(uuid, name, int(mebibytes) << 20 if mebibytes.isdigit() else None)
        for index, uuid, mebibytes, name in rows
    }


def visible_gpus(installed: Mapping[str, Gpu], environment: Mapping[str, str]) -> tuple[Gpu, ...]:
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return tuple(installed.values())
    gpus = []
    for entry in map(str.strip, listed.split(",")):
        by_uuid = (gpu for gpu in installed.values() if entry[:4] == "GPU-" == gpu.id[:4])
        gpu = installed.get(entry) or next((g for g in by_uuid if g.id.startswith(entry)), None)
        if gpu is None and not (installed and entry.startswith("MIG-")):
            break  # as CUDA does, at the first entry that names no device
        gpus.append(Gpu(entry, gpu.name, gpu.memory) if gpu else Gpu(entry, "MIG", None))
    return tuple(gpus)


def place(flags: ShardFlags, environment: Mapping[str, str]) -> Placement:
    hidden = environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    unwanted = flags.device == "cpu" or (flags.device is None and flags.backend == "cpu")
    gpus = () if hidden or unwanted else visible_gpus(installed_gpus(), environment)
    device = flags.device or _default_device(gpus)
    if device == "cpu":
        gpus = ()
    if gpus and (needed := torch_cuda_version()):
        check_driver(needed)
    world_size = flags.num_shard or _default_world_size(flags, len(gpus), environment)
    if flags.sharded and world_size < 2:
        raise SetupError(f"--sharded true needs at least 2 shards, and there is {world_size}")
    ranks = world_size * flags.num_replicas
    if device == "cuda" and ranks > len(gpus):
        raise SetupError(
            f"{ranks} shards (--num-shard {world_size}, --num-replicas {flags.num_replicas}) "
            f"need a GPU each, and {len(gpus)} are visible"
        )
    needs = {"cpu": "cpu", "shm": "cpu", "cuda": "cuda", "nccl": "cuda"}
    for name, value in (("--backend", flags.backend), ("--collectives", flags.collectives)):
        if needs.get(value, device) != device:
            raise SetupError(f"{name} {value} needs --device {needs[value]}, not {device}")
    return Placement(device, world_size, flags.num_replicas, gpus)


def torch_cuda_version() -> str | None:
    """As in "13.0". None for a build without CUDA."""
    facts = runpy.run_path(str(distribution("torch").locate_file("torch/version.py")))
    return str(facts["cuda"]) if facts["cuda"] else None


def check_driver(needed: str) -> None:
    """A driver runs every CUDA of its own major version. Asking it opens no device."""
    supported = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(supported))
    except OSError as error:
        raise SetupError(
            f"There is a GPU, but its driver did not load: {error}. Put the library's folder on "
            f"LD_LIBRARY_PATH (on GKE, /usr/local/nvidia/lib64). {_OR_THE_CPU}"
        ) from None
    major, rest = divmod(supported.value, 1000)
    if major < int(needed.partition(".")[0]):
        raise SetupError(
            f"This torch is built for CUDA {needed}, and the driver supports {major}.{rest // 10}. "
            f"Upgrade the driver, or install torch's build for CUDA {major}. {_OR_THE_CPU}"
        )


def _default_device(gpus: tuple[Gpu, ...]) -> Device:
    if not gpus:
        return "cpu"
    if not torch_cuda_version():
        log.warning("There is a GPU, but this torch is built without CUDA: using the CPU")
        return "cpu"
    return "cuda"


def _default_world_size(flags: ShardFlags, gpus: int, environment: Mapping[str, str]) -> int:
    """TGI's rule: shard over the GPUs only when a variable lists them, or when asked to."""
    listed = "CUDA_VISIBLE_DEVICES" in environment or "NVIDIA_VISIBLE_DEVICES" in environment
    shard = listed if flags.sharded is None else flags.sharded
    return max(gpus // flags.num_replicas, 1) if shard else 1
