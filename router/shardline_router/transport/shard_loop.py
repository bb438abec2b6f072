"""Serving on one set of shards after another, whatever the kind of model."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from shardline_proto import shard_pb2 as pb
from shardline_router.errors import CannotServe, GenerationError, RequestError
from shardline_router.scheduling.queue import AnyWaiter
from shardline_router.scheduling.recovery import RESTART_WINDOW, Recovery, Workload
from shardline_router.transport.link import ShardLink, ShardsLost, Supervisor
from shardline_router.transport.weights import ServedWeights

T = TypeVar("T")

# A restart that takes longer than both of these has hung, even if its ranks answer pings.
RESTART_SECONDS = 600.0
RESTART_OVER_FIRST_START = 5


class ShardLoop(ABC):
    def __init__(self, step_timeout: float, recovery: Recovery, weights: ServedWeights) -> None:
        self.has_served = asyncio.Event()
        self._step_timeout = step_timeout
        self._recovery = recovery
        self._weights = weights
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()

    async def run(self, addresses: tuple[str, ...], supervisor: Supervisor) -> None:
        """Ends only by raising CannotServe."""
        patience = math.inf
        while True:
            link = ShardLink(addresses, supervisor, self._step_timeout, self.wake)
            try:
                async with link:
                    link.send(pb.Command(start=self._bounds()))
                    began = monotonic()
                    reports = await self._warm_up(link, patience + supervisor.start_seconds)
                    self._weights.check(reports, restarted=self.has_served.is_set())
                    if not self.has_served.is_set():
                        took = monotonic() - began
                        patience = max(RESTART_SECONDS, RESTART_OVER_FIRST_START * took)
                    await self._open(reports)
                    self.has_served.set()
                    await self._serve(link)
            except ShardsLost as loss:
                if not self.has_served.is_set():
                    raise CannotServe(str(loss)) from None
                self._recover(loss)
                supervisor.restart()

    @abstractmethod
    def _bounds(self) -> pb.Start: ...

    @abstractmethod
    async def _open(self, reports: list[pb.Ready]) -> None:
        """New shards have warmed up."""

    @abstractmethod
    async def _serve(self, link: ShardLink) -> None:
        """Until it raises ShardsLost."""

    @abstractmethod
    def _recover(self, loss: ShardsLost) -> None:
        """Prepare to replay on new shards, or raise CannotServe."""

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
    ) -> None:
        """Close the replica and `fail` any culprit. Raises CannotServe if no restart is left."""
        restart, culprit = self._recovery.judge(replica, stalled, out_of_memory=loss.out_of_memory)
        if culprit:
            fail(culprit, GenerationError(f"this request crashes the shards even alone: {loss}"))
        if not restart:
            raise CannotServe(
                f"{loss}. No restart is left: --max-restarts allows "
                f"{self._recovery.max_restarts} in {RESTART_WINDOW / 60:g} minutes"
            )
