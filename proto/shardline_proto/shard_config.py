"""What the launcher tells a shard process."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.host import usable_cores
from shardline_proto.flags import Device, ShardFlags
from shardline_proto.functions import Function

if TYPE_CHECKING:
    from shardline_proto.handshake import Handshake


class Host(NamedTuple):
    """A rank's place among those of its replica that run on its host."""

    rank: int
    ranks: int


@dataclass(frozen=True)
class OnnxModel:
    files: tuple[str, ...]  # in the model's folder: the graph, and then its external data
    providers: tuple[tuple[str, dict[str, str]], ...]  # the most preferred first, with its options


@dataclass(frozen=True, kw_only=True)
class ShardConfig(ShardFlags):
    model: ModelConfig
    replica: int = 0
    rank: int
    world_size: int
    address: str  # where this rank's gRPC server listens
    rendezvous: str  # a torch.distributed init_method, the same for the whole replica
    device: Device = field()  # as the launcher has chosen it
    program: OnnxModel | Function | None = None  # None for a checkpoint of transformers'
    host: Host | None = None  # None if the whole replica is on this host
    handshake: "Handshake | None" = None  # None on a private socket
    tls: tuple[bytes, bytes] | None = field(default=None, repr=False)  # key, certificate chain

    @property
    def local(self) -> Host:
        return self.host or Host(self.rank, self.world_size)

    @property
    def thread_count(self) -> int:
        """The first ranks take the cores that do not divide."""
        share, spare = divmod(usable_cores() // self.num_replicas, self.local.ranks)
        return self.threads or max(share + (self.local.rank < spare), 1)

    @classmethod
    def alone(cls, model: ModelConfig, device: Device) -> "ShardConfig":
        """One rank with the default choices and no router, for tools that drive it themselves."""
        return cls(model=model, rank=0, world_size=1, address="", rendezvous="", device=device)
