"""What the launcher tells a shard process."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from shardline_checkpoint.config import ModelConfig

if TYPE_CHECKING:
    from shardline_proto.handshake import Handshake

Device = Literal["cpu", "cuda"]
BackendName = Literal["auto", "reference", "cpu", "cuda"]
CollectivesName = Literal["auto", "shm", "gloo", "nccl"]


class Host(NamedTuple):
    """A rank's place among those of its group that run on its host."""

    rank: int
    ranks: int


@dataclass(frozen=True, kw_only=True)
class ShardConfig:
    model: ModelConfig
    rank: int
    world_size: int
    address: str  # where this rank's gRPC server listens
    rendezvous: str  # a torch.distributed init_method, the same for the whole group
    device: Device
    backend: BackendName
    collectives: CollectivesName
    threads: int | None  # for each rank; None shares the usable cores among the ranks
    step_timeout: float  # seconds; also the deadline of each collective once serving
    cuda_graphs: tuple[int, ...] | None  # batch sizes; None for the default, () for none
    cuda_memory_fraction: float
    replicas: int = 1  # groups that share this host's cores and memory
    host: Host | None = None  # None if the whole group is on this host
    handshake: "Handshake | None" = None  # None on a private socket
    tls: tuple[bytes, bytes] | None = field(default=None, repr=False)  # key, certificate chain

    @property
    def local(self) -> Host:
        return self.host or Host(self.rank, self.world_size)

    @classmethod
    def alone(cls, model: ModelConfig, device: Device) -> "ShardConfig":
        """One rank with the default choices and no router, for tools that drive it themselves."""
        return cls(
            model=model,
            rank=0,
            world_size=1,
            address="",
            rendezvous="",
            device=device,
            backend="auto",
            collectives="auto",
            threads=None,
            step_timeout=60.0,
            cuda_graphs=None,
            cuda_memory_fraction=1.0,
        )
