"""A model whose batches run in processes of its own: its batcher and its replicas."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Generic

from shardline_proto import shard_pb2 as pb
from shardline_router.config import WorkerConfig
from shardline_router.engine.lifecycle import LOADING
from shardline_router.inference.batching import Batching, Rows, Ticket
from shardline_router.inference.model import RowModel
from shardline_router.inference.worker_loop import WorkerLoop
from shardline_router.scheduling.batcher import RowBatch
from shardline_router.scheduling.recovery import Recovery
from shardline_router.scheduling.timeline import Stage
from shardline_router.telemetry.journal import Status, Telemetry
from shardline_router.telemetry.metrics import declare_standing
from shardline_router.transport.link import Supervisor
from shardline_router.transport.outages import SET_ASIDE, Outages
from shardline_router.transport.weights import ServedWeights

_STAGES = (
    *(Stage.VALIDATION, Stage.QUEUE_BATCH_SIZE, Stage.QUEUE_DELAY, Stage.QUEUE_STEP),
    *(Stage.QUEUE_RESTART, Stage.RESTART, Stage.COMPUTE, Stage.DELIVERY),
)


class WorkerModel(RowModel, Generic[Rows]):
    def __init__(self, name: str, config: WorkerConfig, telemetry: Telemetry) -> None:
        super().__init__(name, config.limits, telemetry, _STAGES)
        self.config = config
        self.signature, self.platform = config.signature, config.platform
        self.facts: Mapping[str, object] = {}
        replicas = len(config.shard_addresses)
        self.batching: Batching[Rows] = Batching(
            name, config.limits, replicas, self._start, self.statistics, telemetry
        )
        self.ready = asyncio.Event()
        self.recovery = Recovery(config.max_restarts)
        self.weights = ServedWeights()
        self.outages = Outages(name, replicas, self.note_outage)
        for index in range(replicas):
            declare_standing(
                telemetry.series.labelled(replica=str(index)),
                partial(self.batching.batcher.up.__getitem__, index),
                partial(self.outages.__contains__, index),
            )
        self.restarts = telemetry.series.counter(
            "shardline_restarts_total", "Restarts of a replica"
        )
        self._replicas = [WorkerLoop(self, index) for index in range(replicas)]

    @property
    def unready_reason(self) -> str | None:
        if not self.ready.is_set():
            return self.refusal or LOADING
        down = SET_ASIDE if self.outages.is_total else "restarting"
        return self.refusal or (None if any(self.batching.batcher.up) else down)

    def card(self) -> dict[str, object]:
        return {**super().card(), **self.facts}

    async def run(self, supervisors: Sequence[Supervisor]) -> None:
        """Serve until cancelled, or raise CannotServe in an exception group."""
        async with asyncio.TaskGroup() as tasks:
            replicas = zip(self._replicas, self.config.shard_addresses, supervisors, strict=True)
            for replica, addresses, supervisor in replicas:
                tasks.create_task(replica.run(addresses, supervisor))
            await self._prepare()
            for replica in self._replicas:
                await replica.has_served.wait()
            self.ready.set()

    def bounds(self) -> pb.Start:
        return pb.Start()

    def probe(self) -> pb.Command | None:
        """A batch that is safe to run at any time, if one is known."""
        return None

    @abstractmethod
    def take(self, worker: int, result: pb.StepResult) -> None:
        """End the batch that the worker was running."""

    @abstractmethod
    async def _prepare(self) -> None:
        """What the router itself needs before it can serve."""

    @abstractmethod
    def _command(self, batch: RowBatch[Ticket[Rows]]) -> pb.Command: ...

    def _start(self, worker: int, batch: RowBatch[Ticket[Rows]]) -> None:
        self._replicas[worker].send(self._command(batch))

    def _status(self) -> Status:
        status = super()._status()
        return status._replace(sentence=self.outages.sentences() + status.sentence)
