"""One model that generates: its scheduler, its dispatcher and a step loop for each replica."""

import asyncio
import logging
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from shardline_proto import shard_pb2 as pb
from shardline_router.config import EngineConfig, Limits
from shardline_router.engine.client import TokenStream
from shardline_router.engine.control import Control
from shardline_router.engine.dispatcher import Dispatcher
from shardline_router.engine.lifecycle import LOADING
from shardline_router.engine.output import TextStreams
from shardline_router.engine.replicas import Replicas
from shardline_router.engine.step_loop import StepLoop
from shardline_router.errors import CannotServe
from shardline_router.scheduling.recovery import Recovery
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.telemetry.journal import Status, Telemetry
from shardline_router.telemetry.metrics import Metrics
from shardline_router.telemetry.request_trace import RequestTrace
from shardline_router.telemetry.status import meters, sentence
from shardline_router.transport import messages
from shardline_router.transport.link import Supervisor
from shardline_router.transport.outages import SET_ASIDE, Outages

log = logging.getLogger(__name__)


class Engine:
    """Implements EngineClient."""

    def __init__(
        self,
        limits: Limits,
        config: EngineConfig,
        addresses: tuple[tuple[str, ...], ...],
        name: str,
        telemetry: Telemetry,
    ) -> None:
        self.ready = asyncio.Event()
        self.scheduler = Scheduler(limits, replicas=len(addresses))
        self._config = config
        self._addresses = addresses
        self._metrics = Metrics(telemetry.series, self.scheduler, config.speculate, name)
        telemetry.journal.models.append(self._status)
        self._replicas = replicas = Replicas(self.scheduler)
        self.dispatcher = Dispatcher(
            name,
            telemetry,
            self.scheduler,
            self._metrics,
            replicas.wake,
            config.max_stream_delay_ms / 1000,
        )
        shared = self.scheduler, self.dispatcher, Recovery(config.max_restarts), self._metrics
        self.outages = Outages(name, len(addresses), self.dispatcher.note_outage)
        for index, replica in enumerate(self.scheduler.replicas):
            own = replicas.first_weights, self.outages, partial(self._on_ready, index)
            replicas.loops.append(StepLoop(index, replica, *shared, config, *own))
        self.control = Control(self.scheduler, self.dispatcher, replicas)
        self._first_reports: dict[int, list[pb.Ready]] = {}
        self._facts: Mapping[str, object] = {}
        self._sized = asyncio.Event()

    @property
    def limits(self) -> Limits:
        return self.scheduler.limits

    @property
    def facts(self) -> Mapping[str, object]:
        budget = min(replica.prefill_budget.tokens for replica in self.scheduler.replicas)
        weights = {"weights_fingerprint": self.control.weights.fingerprint, **self.control.source}
        return {**self._facts, **weights, "max_batch_prefill_tokens": budget}

    @property
    def unready_reason(self) -> str | None:
        if self.dispatcher.text_streams is None:
            return self.dispatcher.refusal or LOADING
        serving = self.control.is_holding or any(each.up for each in self.scheduler.replicas)
        down = SET_ASIDE if self.outages.is_total else "restarting"
        return self.dispatcher.refusal or (None if serving else down)

    def reserve(
        self, sequences: int, trace: RequestTrace | None = None
    ) -> AbstractContextManager[TokenStream]:
        return self.dispatcher.reserve(sequences, trace or RequestTrace())

    async def run(
        self, supervisors: Sequence[Supervisor], text_streams: Awaitable[TextStreams]
    ) -> None:
        """Serve until cancelled, or raise CannotServe in an exception group."""
        async with asyncio.TaskGroup() as tasks:
            self._replicas.start(tasks, self._addresses, supervisors)
            loaded = await text_streams
            await self._sized.wait()
            await asyncio.sleep(0)  # lets the step loops open their replicas
            self.dispatcher.text_streams = loaded
            shown = ("model_device_type", "model_dtype", "backend", "num_shard", "collectives")
            log.info("Shards: %s", ", ".join(f"{name} {self.facts[name]}" for name in shown))
            log.info("Limits: %s", self.limits.describe())
            self.ready.set()
            await asyncio.Future()  # the group must outlive any one replica

    def set_limits(self, values: Mapping[str, Any]) -> None:
        self.scheduler.set_limits(replace(self.limits, **values))
        self._replicas.wake()

    def _status(self) -> Status:
        said = self.outages.sentences()
        said += sentence(self.scheduler, self.unready_reason, self.dispatcher.overload)
        tokens = int(self._metrics.requests.tokens.value)
        return Status(self.dispatcher.name, said, meters(self.scheduler), tokens)

    async def _on_ready(self, index: int, reports: list[pb.Ready]) -> None:
        """The first shards of all the replicas settle the limits."""
        if self._sized.is_set():
            log.info("Replica %d has restarted", index)
            return
        self._first_reports[index] = reports
        if len(self._first_reports) == len(self._addresses):
            self._settle_limits(min(map(messages.cache_tokens, self._first_reports.values())))
            facts = messages.facts(reports, self._config)
            self._facts = {**facts, "num_replicas": len(self._addresses)}
            self._sized.set()
        await self._sized.wait()

    def _settle_limits(self, cache_tokens: int) -> None:
        _check_fit(cache_tokens, self._config.least_total_tokens)
        total = min(self.limits.max_total_tokens, cache_tokens)
        self.scheduler.limits = replace(
            self.limits,
            max_batch_total_tokens=cache_tokens,
            max_total_tokens=total,
            max_input_tokens=min(self.limits.max_input_tokens, total - 1),
        )
        self._metrics.requests.fit_buckets(self.limits)


def _check_fit(cache_tokens: int, needed: int) -> None:
    if cache_tokens < needed:
        raise CannotServe(
            f"the cache has room for {cache_tokens} tokens, and one request may need {needed}: "
            "lower --max-total-tokens and --max-input-tokens, or add shards or --quantize"
        )
