"""From the flags and the config file to all that a server will run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.hub import Checkpoint
from shardline_launcher import entry_points
from shardline_launcher.config import hardware
from shardline_launcher.config.config_file import ConfigFile
from shardline_launcher.config.files import read_keys
from shardline_launcher.config.models import ModelSettings, check_flags, settle_model, short_name
from shardline_launcher.config.parsing import fill
from shardline_launcher.config.pipelines import Pipelines
from shardline_proto.flags import Flags, ModelFlags, ServerFlags
from shardline_router.config import ApiConfig, GeneratorConfig, PipelineConfig, RouterConfig

Addresses = tuple[tuple[str, ...], ...]  # for each replica, for each rank


@dataclass(frozen=True)
class Settings:
    flags: Flags
    api: ApiConfig
    models: Mapping[str, ModelSettings]
    pipelines: Mapping[str, PipelineConfig] = field(default_factory=dict)
    grpc_address: str | None = None
    shard_entry_point: str = entry_points.SHARD  # benchmarks of the router simulate the shards

    def router(self, addresses: Mapping[str, Addresses]) -> RouterConfig:
        return RouterConfig(
            models={
                name: replace(model.router, shard_addresses=addresses[name])
                for name, model in self.models.items()
            },
            pipelines=self.pipelines,
            api=self.api,
            grpc_address=self.grpc_address,
        )


def settle(
    flags: Flags, placement: hardware.Placement, found: Checkpoint | None = None
) -> Settings:
    """One model. Raises SetupError, first for what needs no download."""
    check_flags(flags)
    api = _api(flags.server)
    return Settings(
        flags, api, {short_name(flags.model): settle_model(flags, placement, None, found)}
    )


def settle_file(flags: Flags, file: ConfigFile, environment: Mapping[str, str]) -> Settings:
    """The models and pipelines of a file that has any."""
    if not file.models and flags.model.model_id != ModelFlags.model_id:
        raise SetupError(f"--model-id belongs in a [models.NAME] table of {file.path}")
    asked, placements = file.model_flags(flags), {}
    pipelines, api = Pipelines(file, flags.limits), _api(flags.server)
    for name, each in asked.items():
        with file.at(("models", name)):
            check_flags(each)
            placements[name] = hardware.place(each.shards, environment)
    models = {}
    for name, each in asked.items():
        with file.at(("models", name)):
            models[name] = settle_model(each, placements[name], name)
    _check_aliases(models, file)
    wired = pipelines.wire({name: model.router.signature for name, model in models.items()})
    return Settings(flags, api, _deal_gpus(models, file), wired)


def _check_aliases(models: Mapping[str, ModelSettings], file: ConfigFile) -> None:
    owners = {name: name for name in (*models, *file.pipelines)}
    for name, model in models.items():
        for known in (model.router.model.name, model.router.model.id):
            owners.setdefault(known, name)
    for name, model in models.items():
        for alias in model.router.model.served_model_alias:
            if owners.setdefault(alias, name) != name:
                file.refuse(("models", name), f"the alias {alias} is another model's name")


def _deal_gpus(models: dict[str, ModelSettings], file: ConfigFile) -> dict[str, ModelSettings]:
    """Each model gets GPUs of its own if there are enough. Otherwise all start at the first."""
    on_gpus = {name: model for name, model in models.items() if model.placement.device == "cuda"}
    dealt, taken = dict(models), 0
    for name, model in on_gpus.items():
        placement = replace(model.placement, gpus=model.placement.gpus[taken:])
        dealt[name] = replace(model, placement=placement)
        taken += placement.world_size * placement.replicas
    if all(taken <= len(model.placement.gpus) for model in on_gpus.values()):
        return dealt
    share = 0.0
    for name, model in on_gpus.items():
        if isinstance(model.router, GeneratorConfig):  # its cache takes all that it may
            share += model.flags.shards.cuda_memory_fraction
            if share >= 1:
                advice = "set cuda-memory-fraction so that the generators' add up to less than 1"
                file.refuse(("models", name), f"the models have to share a GPU: {advice}")
    return models


def _api(flags: ServerFlags) -> ApiConfig:
    keys = flags.api_key + read_keys("--api-key-file", flags.api_key_file)
    return fill(ApiConfig, flags, api_keys=keys)
