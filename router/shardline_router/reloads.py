"""Takes in new keys and limits while the server runs. No fault in a file ends a request."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardline_router.catalog import Catalog
from shardline_router.config import ConfigSource

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0  # between readings of the key files


class Reloads:
    def __init__(self, catalog: Catalog, source: ConfigSource) -> None:
        self._catalog = catalog
        self._source = source
        self._key_fault: str | None = None
        self._counts = {
            outcome: catalog.series.labelled(outcome=outcome).counter(
                "shardline_reloads_total", "Reloads of keys and limits"
            )
            for outcome in ("success", "failure")
        }

    async def run(self, asked: asyncio.Event) -> None:
        """Until cancelled. Key files are read and not watched, as Kubernetes swaps their folder."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(asked.wait(), WATCH_SECONDS)
            if asked.is_set():
                asked.clear()
                await self._reload()
            else:
                await self._reload_keys()

    async def _reload(self) -> None:
        try:
            found = await asyncio.to_thread(self._source.read)
        except Exception as error:
            self._refuse(error)
            return
        self._configure(found.api)
        for name, values in found.limits.items():
            self._catalog.set_limits(name, values)
        for change in found.needs_restart:
            log.warning("Only a restart can change %s", change)
        log.info("Reloaded the keys and the limits")

    async def _reload_keys(self) -> None:
        try:
            keys = await asyncio.to_thread(self._source.read_keys)
        except Exception as error:
            if self._key_fault != str(error):
                self._key_fault = str(error)
                self._refuse(error)
            return
        self._key_fault = None
        if not keys.items() <= vars(self._catalog.registry.api).items():
            self._configure(keys)
            log.info("Reloaded the keys, since a key file has changed")

    def _configure(self, values: Mapping[str, Any]) -> None:
        registry = self._catalog.registry
        registry.configure(replace(registry.api, **values))
        self._counts["success"].value += 1

    def _refuse(self, error: Exception) -> None:
        self._counts["failure"].value += 1
        log.error("Nothing was reloaded: %s", error)
