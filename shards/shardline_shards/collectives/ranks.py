"""How the ranks find each other, and which collectives they use."""

import secrets
import time
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from shardline_checkpoint.errors import SetupError
from shardline_proto.shard_config import ShardConfig
from shardline_shards.collectives.base import Alone, Collectives
from shardline_shards.collectives.distributed import Distributed

# Ranks load and compile at their own pace. One that dies meanwhile is the launcher's to notice.
START_UP_SECONDS = 3600.0


@dataclass(frozen=True)
class Ranks:
    collectives: Collectives
    store: Store | None = None  # None for one rank
    step_timeout: float = START_UP_SECONDS

    @classmethod
    def join(cls, config: ShardConfig, device: torch.device, fallbacks: list[str]) -> "Ranks":
        """Appends to `fallbacks` if `auto` has to settle for slower collectives."""
        if config.world_size == 1:
            return cls(Alone())
        timeout = timedelta(seconds=START_UP_SECONDS)
        store, _, _ = next(
            rendezvous(config.rendezvous, config.rank, config.world_size, timeout=timeout)
        )
        store.set_timeout(timeout)
        if config.host:
            store = _unused_corner(store, config.rank, config.world_size)
        collectives = _connect(config, device, store, fallbacks)
        if config.exact and isinstance(collectives, Distributed):
            collectives.add_in_rank_order()
        return cls(collectives, store, config.step_timeout)

    def meet(self, occasion: str, word: str = "") -> list[str]:
        """Wait for every rank, however long start-up takes it, and return what each said."""
        if self.store is None:
            return [word]
        self.store.set(f"{occasion}/{self.collectives.rank}", f":{word}")  # never an empty value
        keys = (f"{occasion}/{rank}" for rank in range(self.collectives.size))
        return [self.store.get(key).decode()[1:] for key in keys]

    def begin_serving(self) -> None:
        self.collectives.timeout = self.step_timeout


def _unused_corner(store: Store, rank: int, size: int) -> Store:
    """torchrun's store outlives a restart, and still holds the addresses of the dead ranks.

    Each rank adds a random word to a roster. A dead rank's word may be in it at first, but a dead
    rank cannot agree to a roster that has a new word.
    """
    store.set(f"word/{rank}", secrets.token_hex(4))
    while True:
        roster = b"".join(store.get(f"word/{peer}") for peer in range(size))
        store.set(f"roster/{rank}", roster.decode())
        if all(store.get(f"roster/{peer}") == roster for peer in range(size)):
            return PrefixStore(roster.decode(), store)
        time.sleep(0.05)


def _connect(
    config: ShardConfig, device: torch.device, store: Store, fallbacks: list[str]
) -> Collectives:
    rank, size, local = config.rank, config.world_size, config.local.ranks == config.world_size
    fastest = "nccl" if device.type == "cuda" else "shm" if local else "gloo"
    name = fastest if config.collectives == "auto" else config.collectives
    if name not in (fastest, "gloo"):
        raise SetupError(f"--collectives {name} cannot join these shards. Use {fastest}.")
    if name == "nccl":
        group = Distributed.nccl(store, rank, size, START_UP_SECONDS, device)
        if local and config.collectives == "auto":
            group.try_symmetric_memory(device)
        return group
    if name == "shm":
        try:
            from shardline_shards.collectives.shm import SharedMemory
        except ImportError as error:
            if config.collectives == "shm":
                raise SetupError(f"--collectives shm needs the C++ kernels: {error}") from error
            fallbacks.append("The C++ kernels are not built, so the shards add up over gloo.")
        else:
            return SharedMemory(store, rank, size, START_UP_SECONDS)
    return Distributed.gloo(store, rank, size, START_UP_SECONDS, local=local)
