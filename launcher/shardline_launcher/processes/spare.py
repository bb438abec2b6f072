"""A child that imports torch while the launcher finds the model, and then becomes a shard."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from shardline_launcher.config.parsing import without_secrets
from shardline_launcher.processes.process import Child


class Spare:
    def __init__(self) -> None:
        self._environment = without_secrets(os.environ)
        self._child: Child | None = None

    @classmethod
    async def start(cls, module: str | None) -> Self:
        spare = cls()
        if module:
            with suppress(OSError):  # the next process will fail too, and say why
                spare._child = await Child.spawn("shard", spare._environment, module)
        return spare

    async def take(self, environment: Mapping[str, str]) -> Child | None:
        """The child, once. It is of no use for other variables, which imports may have read."""
        if environment != self._environment:
            await self.discard()
        child, self._child = self._child, None
        return child

    async def discard(self) -> None:
        child, self._child = self._child, None
        if child:
            await child.kill()
