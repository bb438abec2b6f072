"""Serving on one set of shards after another, whatever the kind of model."""

import asyncio
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic
from typing import TypeVar

from shardline_proto import shard_pb2 as pb
from shardline_router.errors import CannotServe, GenerationError, RequestError
from shardline_router.scheduling.queue import AnyWaiter
from shardline_router.scheduling.recovery import RESTART_WINDOW, Recovery, Workload
from shardline_router.transport.link import ShardLink, ShardsLost, Supervisor
from shardline_router.transport.outages import Outages
from shardline_router.transport.weights import ServedWeights

log = logging.getLogger(__name__)

T = TypeVar("T")

# A restart that takes longer than both of these has hung, even if its ranks answer pings.
RESTART_SECONDS = 600.0
RESTART_OVER_FIRST_START = 5
PROBE_TOKENS = 8


class ShardLoop(ABC):
    def __init__(
        self,
        index: int,
        step_timeout: float,
        recovery: Recovery,
        weights: ServedWeights,
        outages: Outages,
    ) -> None:
        self.has_served = asyncio.Event()
        self._index = index
        self._is_successor = False  # then even its first shards are probed
        self._patience = math.inf  # seconds for a start, once one has been timed
        self._outages = outages
        self._step_timeout = step_timeout
        self._recovery = recovery
        self._weights = weights
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()

    async def run(self, addresses: tuple[str, ...], supervisor: Supervisor) -> None:
        """Ends only by raising CannotServe."""
        while True:
            link = ShardLink(addresses, supervisor, self._step_timeout, self.wake)
            try:
                async with link:
                    link.send(pb.Command(start=self._bounds()))
                    began = monotonic()
                    reports = await self._warm_up(link, self._patience + supervisor.start_seconds)
                    self._weights.check(reports, restarted=self.has_served.is_set())
                    if not self.has_served.is_set():
                        took = monotonic() - began
                        self._patience = max(RESTART_SECONDS, RESTART_OVER_FIRST_START * took)
                    if self.has_served.is_set() or self._is_successor:
                        await self._probe(reports, partial(self._ask, link))
                        self.note_return()
                    await self._open(reports)
                    self.has_served.set()
                    await self._serve(link)
            except ShardsLost as loss:
                if not self.has_served.is_set():
                    raise CannotServe(str(loss)) from None
                if not self._recover(loss):
                    await self._stay_aside(loss, supervisor)
                supervisor.restart()

    @abstractmethod
    def _bounds(self) -> pb.Start: ...

    @abstractmethod
    async def _probe(
        self, reports: list[pb.Ready], run: Callable[[pb.Command], Awaitable[pb.StepResult]]
    ) -> None:
        """Have restarted shards serve a trivial request. If that kills them, no client is to blame.

        Raises ShardsLost.
        """

    @abstractmethod
    async def _open(self, reports: list[pb.Ready]) -> None:
        """New shards have warmed up."""

    @abstractmethod
    async def _serve(self, link: ShardLink) -> None:
        """Until it raises ShardsLost."""

    @abstractmethod
    def _recover(self, loss: ShardsLost) -> bool:
        """Prepare to replay what it ran, and return the verdict of `_judge`."""

    async def _stay_aside(self, loss: ShardsLost, supervisor: Supervisor) -> None:
        """Until it is time to try again. Raises CannotServe if that leaves nothing to serve."""
        allowed = self._recovery.max_restarts
        why = (
            f"{loss}. No restart is left: --max-restarts allows "
            f"{allowed} in {RESTART_WINDOW / 60:g} minutes"
        )
        if not allowed:
            raise CannotServe(why)
        seconds = self._outages.begin(self._index)
        if self._outages.nothing_can_serve:
            raise CannotServe(why)
        log.error(
            "%s. Replica %d of %s is set aside, and will be tried again in %g s",
            *(why, self._index, self._outages.model, seconds),
        )
        supervisor.kill()
        await asyncio.sleep(seconds)

    def note_return(self) -> None:
        if self._index in self._outages:
            self._outages.end(self._index)

    async def _ask(self, link: ShardLink, command: pb.Command) -> pb.StepResult:
        link.send(command)
        return await self._next(link.take_result)

    async def _warm_up(self, link: ShardLink, seconds: float) -> list[pb.Ready]:
        try:
            async with asyncio.timeout(seconds if math.isfinite(seconds) else None):
                return await self._next(link.reports)
        except TimeoutError:
            raise ShardsLost(f"the new shards are not ready after {seconds:.0f} s") from None

    async def _next(self, take: Callable[[], T | None]) -> T:
        while (value := take()) is None:
            await self._news.wait()
            self._news.clear()
        return value

    def _judge(
        self,
        replica: Workload[AnyWaiter],
        loss: ShardsLost,
        stalled: float,
        fail: Callable[[AnyWaiter, RequestError], None],
    ) -> bool:
        """Close the replica and `fail` any culprit. Return whether it may restart at once."""
        restart, culprit = self._recovery.judge(replica, stalled, out_of_memory=loss.out_of_memory)
        if culprit:
            fail(culprit, GenerationError(f"this request crashes the shards even alone: {loss}"))
        return restart and self._index not in self._outages
