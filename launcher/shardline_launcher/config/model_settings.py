"""All that is settled about one model, from which its processes are told their parts."""

from dataclasses import dataclass, replace
from pathlib import Path

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.hub import Checkpoint
from shardline_launcher.config import hardware
from shardline_launcher.config.parsing import fill
from shardline_proto.flags import Flags
from shardline_proto.functions import Function
from shardline_proto.shard_config import OnnxModel, ShardConfig
from shardline_router.config import GeneratorConfig, WorkerConfig


@dataclass(frozen=True)
class ModelSettings:
    flags: Flags
    placement: hardware.Placement
    checkpoint: Checkpoint
    model: ModelConfig
    router: GeneratorConfig | WorkerConfig  # as yet with no addresses
    program: OnnxModel | Function | None = None
    draft: Checkpoint | None = None

    @property
    def own_files(self) -> tuple[str, ...] | None:
        """All that it reads from its folder, unless that is a checkpoint of transformers'."""
        if self.program is None:
            return None
        return self.program.files if isinstance(self.program, OnnxModel) else ()

    def shard(self, rank: int, address: str, rendezvous: str, replica: int = 0) -> ShardConfig:
        return fill(
            ShardConfig,
            self.flags.shards,
            device=self.placement.device,
            model=self.model,
            program=self.program,
            replica=replica,
            rank=rank,
            world_size=self.placement.world_size,
            address=address,
            rendezvous=rendezvous,
        )

    def reading(self, folder: Path, drafts: Path) -> "ModelSettings":
        """The same, with the processes reading copies of the checkpoints."""
        router = replace(self.router, model=replace(self.router.model, folder=folder))
        draft = self.model.draft and replace(self.model.draft, folder=drafts)
        return replace(self, model=replace(self.model, folder=folder, draft=draft), router=router)
