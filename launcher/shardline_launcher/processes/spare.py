"""A child that imports torch while the launcher finds the model, and then becomes a shard."""

import os
from collections.abc import Mapping
from contextlib import suppress

from shardline_checkpoint.host import numa_nodes
from shardline_launcher.config.parsing import without_secrets
from shardline_launcher.processes.process import Child


class Spare:
    def __init__(self) -> None:
        self._environment = without_secrets(os.environ)
        self._child: Child | None = None

    async def start(self, module: str) -> None:
        if len(numa_nodes()) < 2:  # a shard must be on its node before torch starts any thread
            with suppress(OSError):  # the next process will fail too, and say why
                self._child = await Child.spawn("shard", self._environment, module)

    async def take(self, environment: Mapping[str, str]) -> Child | None:
        """The child, once. It is of no use for other variables, which imports may have read."""
        if environment != self._environment or not (self._child and self._child.is_running):
            await self.discard()
        child, self._child = self._child, None
        return child

    async def discard(self) -> None:
        child, self._child = self._child, None
        if child:
            await child.kill()
