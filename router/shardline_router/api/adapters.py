"""One model's adapters by name. A request holds its adapter itself, and not the name."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shardline_checkpoint.adapters.adapter import Adapter
from shardline_checkpoint.adapters.private_copy import read_adapter
from shardline_checkpoint.adapters.sources import locate_adapter
from shardline_checkpoint.errors import SetupError
from shardline_router.config import AdapterConfig
from shardline_router.errors import CannotServe, Unavailable
from shardline_router.http.body import given
from shardline_router.http.wire import HttpError

BASE_NAMES = ("tgi", "__base_model__")  # what TGI's clients send for no adapter


def no_such_adapter(name: str) -> HttpError:
    message = f"no model or adapter has that name: /v1/models lists them. {given(name)}"
    return HttpError(404, "model_not_found", message)


class _Entry(NamedTuple):
    source: str
    adapter: Adapter | None  # None while the server starts


class AdapterTable:
    def __init__(self, config: AdapterConfig) -> None:
        self._config = config
        self._entries = {name: _Entry(source, None) for name, (source, _) in config.given.items()}

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._entries

    def sources(self) -> dict[str, str]:
        return {name: entry.source for name, entry in self._entries.items()}

    def get(self, name: str) -> Adapter:
        """Any thread may call this."""
        if (entry := self._entries.get(name)) is None:
            raise no_such_adapter(name)
        if entry.adapter is None:
            raise Unavailable("the server is loading its adapters")
        return entry.adapter

    async def load_given(self, is_taken: Callable[[str], bool]) -> None:
        for name, (source, folder) in self._config.given.items():
            if is_taken(name):
                raise CannotServe(
                    f"the adapter {name} has a model's name: give it another, as in name=path"
                )
            try:
                await self._read(name, source, folder)
            except SetupError as error:
                raise CannotServe(f"the adapter {name} did not load: {error}") from None

    async def load(self, name: str, source: str) -> None:
        """Raises SetupError, and then nothing has changed."""
        folder = await asyncio.to_thread(locate_adapter, source, self._config.hub_cache)
        await self._read(name, source, folder)

    def unload(self, name: str) -> None:
        del self._entries[name]

    async def _read(self, name: str, source: str, folder: Path) -> None:
        targets, rank = self._config.targets, self._config.most_rank
        adapter = await asyncio.to_thread(read_adapter, folder, targets, rank)
        self._entries[name] = _Entry(source, adapter)
