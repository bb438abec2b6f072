"""One replica of a WorkerModel: its batches, and its restarts."""

import logging
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from shardline_proto import shard_pb2 as pb
from shardline_router.scheduling.batcher import Worker
from shardline_router.transport.link import ShardLink, ShardsLost
from shardline_router.transport.messages import shard_facts
from shardline_router.transport.shard_loop import ShardLoop

if TYPE_CHECKING:
    from shardline_router.inference.worker_model import WorkerModel

log = logging.getLogger(__name__)


class WorkerLoop(ShardLoop):
    """One shard process at a time, which runs one batch at a time."""

    def __init__(self, model: "WorkerModel[Any]", index: int) -> None:
        config = model.config
        shared = model.recovery, model.weights, model.outages
        super().__init__(index, config.step_timeout, *shared)
        self._model = model
        self._batching = model.batching
        self._link: ShardLink | None = None

    def send(self, command: pb.Command) -> None:
        assert self._link is not None
        self._link.send(command)

    def _bounds(self) -> pb.Start:
        return self._model.bounds()

    async def _probe(
        self, reports: list[pb.Ready], run: Callable[[pb.Command], Awaitable[pb.StepResult]]
    ) -> None:
        if command := self._model.probe():
            await run(command)

    async def _open(self, reports: list[pb.Ready]) -> None:
        self._model.facts = shard_facts(reports)
        if self.has_served.is_set():
            log.info("Replica %d of %s has restarted", self._index, self._model.name)

    async def _serve(self, link: ShardLink) -> None:
        self._link = link
        self._batching.batcher.up[self._index] = True
        self._batching.plan()
        try:
            while True:
                self._model.take(self._index, await self._next(link.take_result))
        finally:
            self._batching.batcher.up[self._index] = False

    def _recover(self, loss: ShardsLost) -> bool:
        batcher, name = self._batching.batcher, self._model.name
        worker = Worker(batcher, self._index)
        restarts = self._judge(
            worker, loss, monotonic(), lambda part, why: self._batching.fail(part.job, why)
        )
        self._model.restarts.value += 1
        if restarts:
            log.warning("%s: %s. Restarting, to run its batch again", name, loss)
        if loss.out_of_memory and batcher.limits.max_batch_prefill_tokens:
            log.warning("For now, batches of %s hold %d tokens", name, batcher.budget.tokens)
        self._batching.plan()  # other replicas may take its rows
        return restarts
