"""From the flags and the config file to all that a server will run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.hub import Checkpoint
from shardline_launcher import entry_points
from shardline_launcher.config import hardware
from shardline_launcher.config.config_file import ConfigFile
from shardline_launcher.config.keys import KeySources
from shardline_launcher.config.model_settings import ModelSettings
from shardline_launcher.config.models import check_flags, settle_model, short_name
from shardline_launcher.config.parsing import fill
from shardline_launcher.config.pipelines import Pipelines
from shardline_launcher.config.programs import settle_function
from shardline_launcher.output import SharedCount
from shardline_proto.flags import Flags, ModelFlags
from shardline_router.config import (
    ApiConfig,
    ConfigSource,
    GeneratorConfig,
    PipelineConfig,
    RouterConfig,
)

Addresses = tuple[tuple[str, ...], ...]  # for each replica, for each rank

_BODY_BYTES, _IMAGE_BODY_BYTES = 2_000_000, 32_000_000


@dataclass(frozen=True)
class Settings:
    flags: Flags
    keys: KeySources
    api: ApiConfig
    models: Mapping[str, ModelSettings]
    pipelines: Mapping[str, PipelineConfig] = field(default_factory=dict)
    grpc_address: str | None = None
    source: ConfigSource | None = None
    output: SharedCount | None = None  # of the lines that were dropped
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
            source=self.source,
            dropped_lines=self.output.read if self.output else int,
        )


def settle(
    flags: Flags,
    placement: hardware.Placement,
    found: Checkpoint | None = None,
    file: ConfigFile | None = None,
) -> Settings:
    """One model. Raises SetupError, first for what needs no download."""
    check_flags(flags)
    name = short_name(flags.model)
    keys = KeySources.of(flags.server, file, [name])
    secrets = keys.read()
    models = {name: settle_model(flags, placement, None, found)}
    return Settings(flags, keys, _api(flags, secrets, models), models)


def settle_file(flags: Flags, file: ConfigFile, environment: Mapping[str, str]) -> Settings:
    """The models and pipelines of a file that has any."""
    if not file.models and flags.model.model_id != ModelFlags.model_id:
        raise SetupError(f"--model-id belongs in a [models.NAME] table of {file.path}")
    asked, placements = file.model_flags(flags), {}
    pipelines = Pipelines(file, flags)
    keys = KeySources.of(flags.server, file, [*file.models, *file.pipelines])
    secrets = keys.read()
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
    models = _deal_gpus(models, file)
    for name in [name for name, pipeline in wired.items() if pipeline.process]:
        models[name] = settle_function(flags, name, wired.pop(name))
    return Settings(flags, keys, _api(flags, secrets, models), models, wired)


def _api(flags: Flags, keys: Mapping[str, Any], models: Mapping[str, ModelSettings]) -> ApiConfig:
    takes_images = any(each.router.model.vision for each in models.values())
    limit = flags.server.payload_limit or (_IMAGE_BODY_BYTES if takes_images else _BODY_BYTES)
    return fill(ApiConfig, flags.server, payload_limit=limit, **keys)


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
