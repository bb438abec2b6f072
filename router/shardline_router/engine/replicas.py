"""Runs a generator's step loops, and replaces a replica with one that has other weights."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import monotonic

from shardline_checkpoint.errors import SetupError
from shardline_router.engine.step_loop import StepLoop
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.transport.link import Replacer, Supervisor
from shardline_router.transport.weights import ServedWeights

_GLANCE_SECONDS = 0.01


async def until(condition: Callable[[], object]) -> None:
    """It polls, so that no step pays for what an operator only rarely waits for."""
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(_GLANCE_SECONDS)


@dataclass(eq=False)
class _Running:
    loop: StepLoop
    supervisor: Supervisor
    task: asyncio.Task[None]


class Replicas:
    """A replica serves one version for life, through all its restarts."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.first_weights = ServedWeights()
        self.loops: list[StepLoop] = []  # those that may have work
        self._scheduler = scheduler
        self._running: list[_Running] = []  # by index
        for replica in scheduler.replicas:
            replica.version = self.first_weights

    def start(
        self,
        tasks: asyncio.TaskGroup,
        addresses: Sequence[tuple[str, ...]],
        supervisors: Sequence[Supervisor],
    ) -> None:
        self._tasks = tasks
        for loop, own, supervisor in zip(self.loops, addresses, supervisors, strict=True):
            task = tasks.create_task(loop.run(own, supervisor))
            self._running.append(_Running(loop, supervisor, task))

    def wake(self) -> None:
        for loop in self.loops:
            loop.wake()

    def replacer(self, index: int) -> Replacer:
        return _replacer(self._running[index])

    async def replace(
        self,
        index: int,
        weights: ServedWeights,
        held: int,
        beside: bool,
        on_trial: Callable[[], None] | None = None,
    ) -> None:
        """`on_trial` is for weights that no replica has served yet, and is called if they serve.

        If they do not, it raises SetupError, and the old weights are in place again.
        """
        old = self._running[index]
        if not beside:
            await self._retire(old)
        try:
            new = await self._start(old, weights, held, is_trial=on_trial is not None)
        except SetupError:
            if not beside:
                version = old.loop.replica.version
                assert isinstance(version, ServedWeights)
                self._install(index, await self._start(old, version, None, is_trial=False))
            raise
        self._install(index, new)
        if on_trial:
            on_trial()
        if beside:
            ours, theirs = new.loop.replica, old.loop.replica
            ours.twin, theirs.twin = theirs, ours
            self._scheduler.replicas.append(theirs)
            await self._retire(old)
            self._scheduler.replicas.remove(theirs)
            ours.twin = None
            if ours.up:  # the old one may have been set aside under their one index
                new.loop.note_return()
            self.wake()

    async def _start(
        self, old: _Running, weights: ServedWeights, held: int | None, is_trial: bool
    ) -> _Running:
        """Shards that are not on trial fail as any replica's do, and are restarted."""
        loop = old.loop.successor(weights)
        loop.replica.is_retiring = True  # it takes nothing until the scheduler knows of it
        if not is_trial:
            loop.has_served.set()
        addresses, supervisor = await _replacer(old).successor(held)
        new = _Running(loop, supervisor, asyncio.create_task(loop.run(addresses, supervisor)))
        await until(lambda: loop.replica.up or loop.replica.is_set_aside or new.task.done())
        if not loop.has_served.is_set():
            await _replacer(new).stop()
            raise SetupError(str(new.task.exception()))
        self._tasks.create_task(_awaited(new.task))
        return new

    def _install(self, index: int, new: _Running) -> None:
        self._running[index] = new
        self._scheduler.replicas[index] = new.loop.replica
        new.loop.replica.set_limits(self._scheduler.limits)
        new.loop.replica.is_retiring = False
        self.loops.append(new.loop)
        self.wake()

    async def _retire(self, old: _Running) -> None:
        """It finishes its own sequences, and the waiting ones that no other replica could take."""
        scheduler, replica = self._scheduler, old.loop.replica

        def is_done() -> bool:
            alike = [each for each in scheduler.replicas if each.version is replica.version]
            replica.is_retiring = any(each.up for each in alike if each is not replica)
            is_wanted = scheduler.queue and scheduler.queue.head.version is replica.version
            self.wake()
            return not (replica.members or (is_wanted and not replica.is_retiring))

        await until(is_done)
        replica.is_retiring = True
        old.task.cancel()
        self.loops.remove(old.loop)
        replica.close(monotonic())
        await asyncio.wait([old.task])
        await _replacer(old).stop()


def _replacer(running: _Running) -> Replacer:
    if (replacer := running.supervisor.replacer) is None:
        raise SetupError(
            "torchrun owns these shards: restart them, and the router, on the new weights"
        )
    return replacer


async def _awaited(task: asyncio.Task[None]) -> None:
    await task
