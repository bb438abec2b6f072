"""Every replica's processes and the weights that they read, as the router asks for them."""

import asyncio
import json
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.hub import Checkpoint, download_weights
from shardline_launcher.config.model_settings import ModelSettings
from shardline_launcher.config.settings import Addresses, Settings
from shardline_launcher.config.updates import fit_beside, with_weights
from shardline_launcher.processes.control import Message
from shardline_launcher.processes.held import HeldCheckpoint
from shardline_launcher.processes.preflight import preflight
from shardline_launcher.processes.replica import ReplicaProcesses
from shardline_launcher.processes.spare import Spare

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Weights:
    name: str  # of the model
    model: ModelSettings  # it reads the held files
    held: HeldCheckpoint


@dataclass
class _Replica:
    processes: ReplicaProcesses
    weights: _Weights
    nth: int  # within its model
    task: asyncio.Task[None] | None = None  # while it runs


class Fleet:
    """From its making on, every process reads a checkpoint's files as they were then."""

    def __init__(self, settings: Settings, folder: Path, spare: Spare) -> None:
        self._folder, self._spare, self._numbers = folder, spare, count()
        # Not the loop's own executor, which it waits for: a signal need not wait for a download.
        self._downloader = ThreadPoolExecutor(1)
        self._weights: dict[int, _Weights] = {}
        self._replicas: list[_Replica] = []
        self._asked: asyncio.Queue[Message] = asyncio.Queue()
        first = [self._weights[self._hold(*each)] for each in settings.models.items()]
        self._drafts: dict[str, HeldCheckpoint] = {}  # by model. They outlast its weights
        models = {}
        for each in first:
            drafts = each.held.folder.with_suffix(".draft")
            if draft := each.model.draft:
                self._drafts[each.name] = HeldCheckpoint(draft.folder, drafts)
                self._drafts[each.name].copy_small_files()
            models[each.name] = each.model.reading(each.held.folder, drafts)
        self.settings = replace(settings, models=models)
        self.addresses: dict[str, Addresses] = {}
        for each in first:
            each.model = models[each.name]
            own = [self._add(each, nth) for nth in range(each.model.placement.replicas)]
            self.addresses[each.name] = tuple(replica.processes.addresses for replica in own)

    def obey(self, message: Message) -> None:
        if message.kind in ("kill", "restart"):
            self._replicas[message.replica].processes.kill(restart=message.kind == "restart")
        else:
            self._asked.put_nowait(message)

    async def run(self, tell_router: Callable[[Message], None]) -> None:
        """Until cancelled. No process outlives the call."""
        if all(weights.model.program for weights in self._weights.values()):
            await self._spare.discard()
        for weights in self._weights.values():
            await preflight(weights.model)
        for weights in self._weights.values():
            await self._download(weights.model.checkpoint, weights.held)
            if draft := weights.model.draft:
                await self._download(draft, self._drafts[weights.name])
        async with asyncio.TaskGroup() as tasks:

            def start(replica: _Replica) -> None:
                replica.task = tasks.create_task(replica.processes.run(tell_router))

            for replica in self._replicas:
                start(replica)
            while message := await self._asked.get():
                try:
                    answer = await self._answer(message, start)
                except Exception as error:  # a checkpoint's faults must not end the server
                    if not isinstance(error, SetupError):
                        log.exception("Failed")
                    tell_router(Message("refused", text=str(error)))
                else:
                    tell_router(Message("answer", text=json.dumps(answer)))

    def in_source_terms(self, message: str) -> str:
        for weights in self._weights.values():
            message = weights.held.in_source_terms(message)
        return message

    async def _answer(self, message: Message, start: Callable[[_Replica], None]) -> object:
        replica, arguments = self._replicas[message.replica], json.loads(message.text)
        if message.kind == "prepare":
            return await self._prepare(replica.weights, *arguments)
        if message.kind == "successor":
            weights = replica.weights if arguments[0] is None else self._weights[arguments[0]]
            start(new := self._add(weights, replica.nth))
            return len(self._replicas) - 1, new.processes.addresses
        if message.kind == "stop" and replica.task:
            replica.task.cancel()
            await asyncio.wait([replica.task])
            replica.task = None
        elif message.kind == "release":
            self._release()
        return None

    async def _prepare(
        self, old: _Weights, source: str, revision: str | None, cache: list[int]
    ) -> tuple[int, str | None, bool]:
        loop = asyncio.get_running_loop()
        first = self.settings.models[old.name]
        model = await loop.run_in_executor(self._downloader, with_weights, first, source, revision)
        try:
            weights = self._weights[number := self._hold(old.name, model)]
            weights.model = replace(model, model=replace(model.model, folder=weights.held.folder))
            await self._download(model.checkpoint, weights.held)
        except Exception:
            self._release()
            raise
        return number, model.checkpoint.sha, fit_beside(weights.model, *cache)

    def _hold(self, name: str, model: ModelSettings) -> int:
        number = next(self._numbers)
        place = self._folder / f"model.{number}.d"
        held = HeldCheckpoint(model.checkpoint.folder, place, model.own_files)
        self._weights[number] = _Weights(name, model, held)
        held.copy_small_files()
        if not model.checkpoint.missing_files():
            held.hold_weights()
        return number

    async def _download(self, checkpoint: Checkpoint, held: HeldCheckpoint) -> None:
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._downloader, download_weights, checkpoint)
        held.hold_weights()

    def _add(self, weights: _Weights, nth: int) -> _Replica:
        settings = replace(
            self.settings, models={**self.settings.models, weights.name: weights.model}
        )
        index, folder = len(self._replicas), self._folder
        held = weights.held, *filter(None, [self._drafts.get(weights.name)])
        processes = ReplicaProcesses(index, settings, weights.name, nth, folder, held, self._spare)
        self._replicas.append(_Replica(processes, weights, nth))
        return self._replicas[-1]

    def _release(self) -> None:
        """The small files of the first weights stay, since later ones are compared with them."""
        served = {replica.weights for replica in self._replicas if replica.task}
        for number, weights in list(self._weights.items()):
            if weights not in served:
                del self._weights[number]
                weights.held.close(keep_small_files=number < len(self.settings.models))
