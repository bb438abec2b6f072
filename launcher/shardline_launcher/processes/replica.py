"""The processes of one replica. The router decides when they are restarted."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from shardline_checkpoint.memory_file import memory_file
from shardline_launcher.config.parsing import without_secrets
from shardline_launcher.config.settings import Settings
from shardline_launcher.processes.control import Message
from shardline_launcher.processes.held import HeldCheckpoint
from shardline_launcher.processes.process import Child
from shardline_launcher.processes.run_folder import advice_if_full
from shardline_launcher.processes.shard_job import become_shard
from shardline_launcher.processes.spare import Spare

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
        held: Sequence[HeldCheckpoint],
        spare: Spare,
    ) -> None:
        self._held = held
        self._spare = spare
        self._settings = settings.models[model]
        placement = self._settings.placement
        ranks = range(placement.world_size)
        self.addresses = tuple(f"unix:{folder}/{index}-{rank}" for rank in ranks)
        self._kill_wanted = asyncio.Event()
        self._restart_wanted = asyncio.Event()
        self._index, self._nth = index, nth
        self._gpus = placement.gpus_of(nth)
        self._name = "shard" + f"-{model}" * (len(settings.models) > 1)
        self._name += f"-{nth}" * (placement.replicas > 1)
        self._entry_point = settings.shard_entry_point
        self._folder = folder
        self._logs = settings.flags.logs

    def kill(self, *, restart: bool) -> None:
        self._kill_wanted.set()
        if restart:
            self._restart_wanted.set()

    async def run(self, tell_router: Callable[[Message], None]) -> None:
        """Until cancelled. No process outlives the call."""
        while True:
            await self._run_once(tell_router)
            await self._restart_wanted.wait()
            self._kill_wanted.clear()
            self._restart_wanted.clear()

    async def _run_once(self, tell_router: Callable[[Message], None]) -> None:
        def report(cause: str) -> None:
            for held in self._held:
                cause = held.in_source_terms(cause)
            tell_router(Message("died", self._index, cause + advice_if_full(self._folder)))

        async def watch(rank: int, child: Child) -> None:
            last_word = await child.channel.receive()
            cause = f"failed: {last_word.text}" if last_word else await child.ending() or "exited"
            report(f"rank {rank} {cause}")

        children: list[Child] = []
        watchers = []
        for held in self._held:
            held.warn_of_writes()
        try:
            failure = await self._start_all(children)
            tell_router(Message("started", self._index))
            if failure:
                report(failure)
            watchers = [asyncio.create_task(watch(*each)) for each in enumerate(children)]
            await self._kill_wanted.wait()
        finally:
            for watcher in watchers:
                watcher.cancel()
            await asyncio.gather(*(child.kill() for child in children))

    async def _start_all(self, children: list[Child]) -> str | None:
        """Return why they could not be started, as when the system is out of processes."""
        rank = 0
        try:
            for leftover in self._folder.glob(f"{self._index}-*"):
                leftover.unlink(missing_ok=True)
            # The ranks meet through a file in memory, which a full disk cannot keep from growing.
            with os.fdopen(memory_file("rendezvous")) as store:
                for rank in range(len(self.addresses)):
                    await self._start(rank, store.fileno(), children)
        except OSError as error:
            return f"rank {rank} could not be started: {error.strerror}"
        return None

    async def _start(self, rank: int, store: int, children: list[Child]) -> None:
        environment = without_secrets(os.environ)  # a model's own code may run there
        if self._gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.id for gpu in self._gpus)
        rendezvous = f"file:///proc/self/fd/{store}"
        config = self._settings.shard(rank, self.addresses[rank], rendezvous, self._nth)
        job = partial(become_shard, config, os.getpid(), self._entry_point)
        name = f"{self._name}-{rank}"
        inherited = store, *(each for held in self._held for each in held.descriptors)
        spare = None if config.program else await self._spare.take(environment)
        children.append(child := spare or await Child.spawn(name, environment))
        child.assign(name, job, self._logs, inherited)
        log.info("Started %s, process %d", name, child.pid)
