"""The processes of one replica. The router decides when they are restarted."""

import asyncio
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from shardline_launcher.config.parsing import without_secrets
from shardline_launcher.config.settings import Settings
from shardline_launcher.processes.control import Message
from shardline_launcher.processes.held import HeldCheckpoint
from shardline_launcher.processes.process import Child
from shardline_launcher.processes.shard_job import become_shard

log = logging.getLogger(__name__)


class ReplicaProcesses:
    """`index` counts over all the server's models, and `nth` within its own."""

    def __init__(
        self,
        index: int,
        settings: Settings,
        model: str,
        nth: int,
        folder: Path,
        held: HeldCheckpoint,
    ) -> None:
        self._held = held
        self._settings = settings.models[model]
        placement = self._settings.placement
        ranks = range(placement.world_size)
        self.addresses = tuple(f"unix:{folder}/{index}-{rank}" for rank in ranks)
        self.restart_wanted = asyncio.Event()
        self._index = index
        self._gpus = placement.gpus_of(nth)
        self._name = "shard" + f"-{model}" * (len(settings.models) > 1)
        self._name += f"-{nth}" * (placement.replicas > 1)
        self._entry_point = settings.shard_entry_point
        self._folder = folder
        self._logs = settings.flags.logs

    async def run(self, tell_router: Callable[[Message], None]) -> None:
        """Until cancelled. No process outlives the call."""
        while True:
            children: list[Child] = []
            watchers = []
            self._held.warn_of_writes()
            try:
                for rank in range(len(self.addresses)):
                    children.append(await self._start(rank))
                tell_router(Message("started", self._index))
                watchers = [
                    asyncio.create_task(self._watch(rank, child, tell_router))
                    for rank, child in enumerate(children)
                ]
                await self.restart_wanted.wait()
                self.restart_wanted.clear()
            finally:
                for watcher in watchers:
                    watcher.cancel()
                await asyncio.gather(*(child.kill() for child in children))
            for leftover in self._folder.glob(f"{self._index}-*"):
                leftover.unlink()

    async def _start(self, rank: int) -> Child:
        environment = without_secrets(os.environ)  # a model's own code may run there
        if self._gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.id for gpu in self._gpus)
        rendezvous = f"file://{self._folder}/{self._index}-store"
        config = self._settings.shard(rank, self.addresses[rank], rendezvous)
        job = partial(become_shard, config, os.getpid(), self._entry_point)
        name = f"{self._name}-{rank}"
        child = await Child.start(name, job, self._logs, environment, self._held.descriptors)
        log.info("Started %s, process %d", name, child.pid)
        return child

    async def _watch(self, rank: int, child: Child, tell_router: Callable[[Message], None]) -> None:
        last_word = await child.channel.receive()
        cause = f"failed: {last_word.text}" if last_word else await child.ending() or "exited"
        tell_router(Message("died", self._index, f"rank {rank} {cause}"))
