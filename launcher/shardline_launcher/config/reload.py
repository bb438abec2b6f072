"""Reads the flags and their files again, and sorts out what a running server can change."""

import argparse
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from shardline_checkpoint.errors import SetupError
from shardline_launcher.config.config_file import ConfigFile
from shardline_launcher.config.keys import KeySources
from shardline_launcher.config.limits import DEFAULT_BATCH_ROWS, check_limits, queue_limits
from shardline_launcher.config.model_settings import ModelSettings
from shardline_launcher.config.parsing import option, read_flags
from shardline_launcher.config.pipelines import Pipelines
from shardline_launcher.config.settings import Settings
from shardline_proto.flags import Flags, LimitFlags
from shardline_router.config import Limits, PipelineConfig, Reload

_SERVER = ("max_best_of", "max_stop_sequences", "max_top_n_tokens", "max_client_batch_size")
_PLACES = ("max_concurrent_requests", "max_batch_size")
_QUEUE = (*_PLACES, "max_queued_requests", "queue_timeout", "max_queue_delay")
_POLICY = ("waiting_served_ratio", "max_waiting_tokens")
_LIVE = (*_SERVER, *_QUEUE, *_POLICY, "max_queue_delay_ms", "api_key", "api_key_file")


def read_command(arguments: argparse.Namespace) -> tuple[Flags, ConfigFile | None]:
    path = read_flags(arguments, os.environ).server.config
    file = ConfigFile(path) if path else None
    return read_flags(arguments, os.environ, file.settings if file else {}), file


class Reloader:
    """The router's ConfigSource. The command line and the environment stay as they were."""

    def __init__(self, arguments: argparse.Namespace, started: Settings) -> None:
        self._arguments = arguments
        self._started = started
        self._keys = started.keys
        self._is_locked = bool(started.api.api_keys or started.api.named_keys)

    def read_keys(self) -> Mapping[str, Any]:
        return self._keys.read(self._is_locked)

    def read(self) -> Reload:
        started, (flags, file) = self._started, read_command(self._arguments)
        sources = KeySources.of(flags.server, file, [*started.models, *started.pipelines])
        keys = sources.read(self._is_locked)
        models, pipelines = self._tables(flags, file)
        stale = [*_changed(started.flags, flags, ("server", "logs"))]
        listed = {*started.models, *started.pipelines} ^ {*models, *pipelines}
        stale += [f"whether {name} is served" for name in sorted(listed)]
        limits = {}
        for name in models.keys() & started.models.keys():
            model, asked = started.models[name], models[name]
            limits[name], refused = _model_limits(model, asked.limits)
            changed = _changed(model.flags, asked, ("model", "shards", "limits"))
            stale += [f"{change} of {name}" for change in (*changed, *refused)]
        for name in pipelines.keys() & started.models.keys():  # it has a process of its own
            limits[name] = _values(pipelines[name].limits, _QUEUE)
            batch_size = limits[name].pop("max_batch_size")
            if batch_size != started.models[name].router.limits.max_batch_size:
                stale.append(f"the batching of {name}")
        for name in pipelines.keys() & started.pipelines.keys():
            limits[name], refused = _pipeline_limits(started.pipelines[name], pipelines[name])
            stale += [f"{change} of {name}" for change in refused]
        self._keys, self._is_locked = sources, any(keys.values())
        return Reload({**keys, **_values(flags.server, _SERVER)}, limits, tuple(stale))

    def _tables(
        self, flags: Flags, file: ConfigFile | None
    ) -> tuple[Mapping[str, Flags], Mapping[str, PipelineConfig]]:
        if not (file and file.has_tables):
            return dict.fromkeys(list(self._started.models)[:1], flags), {}
        models, pipelines = file.model_flags(flags), Pipelines(file, flags)
        for name in sorted(models.keys() - self._started.models.keys()):
            raise SetupError(f"only a restart can add the model {name}")
        signatures = {name: each.router.signature for name, each in self._started.models.items()}
        return models, pipelines.wire(signatures)


def _changed(old: Flags, new: Flags, sections: Collection[str]) -> Iterator[str]:
    for section in sections:
        before, after = (vars(getattr(flags, section)) for flags in (old, new))
        yield from (option(n) for n in before if before[n] != after[n] and n not in _LIVE)


def _values(source: object, names: Collection[str]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _model_limits(model: ModelSettings, asked: LimitFlags) -> tuple[dict[str, Any], list[str]]:
    """Its new limits, and what is refused: shards have room for the batch that they began with."""
    check_limits(asked)
    started, values = model.router.limits, _values(queue_limits(asked), _QUEUE)
    sized: tuple[str, ...]
    if isinstance(started, Limits):
        values |= _values(asked, _POLICY)
        sized, most, wanted = _PLACES, started.places, replace(started, **values).places
    else:
        wanted = asked.max_batch_size or DEFAULT_BATCH_ROWS
        values["max_batch_size"] = wanted = wanted if model.router.signature.has_rows else 1
        sized, most = ("max_batch_size",), started.max_batch_size or 0
    if wanted <= most:
        return values, []
    flags = " and ".join(option(name) for name in sized if values[name] != getattr(started, name))
    kept = {name: value for name, value in values.items() if name not in sized}
    return kept, [f"{flags} (to a batch over {most})"]


def _pipeline_limits(old: PipelineConfig, new: PipelineConfig) -> tuple[dict[str, Any], list[str]]:
    values, refused = _values(new.limits, _QUEUE), []
    if bool(old.limits.max_batch_size) != bool(new.limits.max_batch_size):
        values, refused = _values(new.limits, ["max_concurrent_requests"]), ["the batching"]
    if replace(new, limits=old.limits) != old:
        refused.append("the steps, tensors or replicas")
    return values, refused
