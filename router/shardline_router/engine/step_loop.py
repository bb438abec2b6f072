"""The loop: plan a step, run it, record it. One runs for each replica."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic

from shardline_proto import shard_pb2 as pb
from shardline_router.config import EngineConfig
from shardline_router.engine.dispatcher import Dispatcher
from shardline_router.engine.probe import probe
from shardline_router.engine.token_times import TokenTimes
from shardline_router.scheduling import steps
from shardline_router.scheduling.plan import Plan, Sampled
from shardline_router.scheduling.recovery import Recovery
from shardline_router.scheduling.replica import Capacity, Replica
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.telemetry.batches import BatchSpans
from shardline_router.telemetry.metrics import Metrics
from shardline_router.transport import messages
from shardline_router.transport.link import ShardLink, ShardsLost
from shardline_router.transport.outages import Outages
from shardline_router.transport.shard_loop import ShardLoop
from shardline_router.transport.weights import ServedWeights

log = logging.getLogger(__name__)


class StepLoop(ShardLoop):
    def __init__(
        self,
        index: int,
        replica: Replica,
        scheduler: Scheduler,
        dispatcher: Dispatcher,
        recovery: Recovery,
        metrics: Metrics,
        config: EngineConfig,
        weights: ServedWeights,
        outages: Outages,
        on_ready: Callable[[list[pb.Ready]], Awaitable[None]],
    ) -> None:
        super().__init__(index, config.step_timeout, recovery, weights, outages)
        self.replica = replica
        self._scheduler = scheduler
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._config = config
        self._on_ready = on_ready
        self._longest = scheduler.limits.max_total_tokens  # before a small cache lowers it
        self._sent_at: deque[float] = deque()  # of the steps in flight
        self._last_result_at = 0.0
        self._token_times = TokenTimes(metrics.requests)
        self._batches = BatchSpans(index)

    def successor(self, weights: ServedWeights) -> "StepLoop":
        """For a replica that is to take the place of this one."""
        loop = StepLoop(
            self._index,
            self.replica.successor(self._scheduler.limits, weights),
            *(self._scheduler, self._dispatcher, self._recovery, self._metrics, self._config),
            *(weights, self._outages, self._on_ready),
        )
        loop._longest, loop._patience, loop._is_successor = self._longest, self._patience, True
        return loop

    def _bounds(self) -> pb.Start:
        limits, replica = self._scheduler.limits, self.replica
        budget, states = replica.prefill_budget, replica.capacity.states
        counts = [cache.block_count for cache in replica.capacity.caches]
        return pb.Start(
            max_sequences=replica.slots,
            max_sequence_tokens=self._longest,
            max_step_tokens=budget.limit + replica.slots * (1 + self._config.speculate),
            max_drafts=self._config.speculate,
            withheld_tokens=budget.limit - budget.tokens,
            max_cache_tokens=limits.max_batch_total_tokens or 0,
            block_counts=[*counts, states] if states else counts,
            max_states=limits.max_recurrent_states or 0,
            least_sequence_tokens=self._config.least_total_tokens,
            adapter_slots=limits.max_loras or 0,
            adapter_rank=limits.max_lora_rank or 0,
        )

    async def _probe(
        self, reports: list[pb.Ready], run: Callable[[pb.Command], Awaitable[pb.StepResult]]
    ) -> None:
        room, needed = messages.cache_tokens(reports), self._scheduler.limits.max_total_tokens
        if room < needed:
            raise ShardsLost(
                f"the new shards' cache has room for {room} tokens, and a request may need {needed}"
            )
        await probe(self._scheduler.limits, self._capacity(reports), run)

    async def _open(self, reports: list[pb.Ready]) -> None:
        await self._on_ready(reports)
        self.replica.open(self._capacity(reports))

    def _capacity(self, reports: list[pb.Ready]) -> Capacity:
        smallest = self._scheduler.limits.max_batch_total_tokens or 0  # of the replicas' caches
        return messages.capacity(reports[0], self._config, smallest)

    async def _serve(self, link: ShardLink) -> None:
        epoch = self._recovery.epoch
        while True:
            self._news.clear()
            result = link.take_result()
            if result is None:
                self._send_steps(link, epoch)
                await self._wait_for_news()
                continue
            plan = self.replica.in_flight[0]
            if (result.epoch, result.id) != (epoch, plan.id):
                raise ShardsLost(f"rank 0 answered step {result.id} in place of {plan.id}")
            sampled = self._record(plan, result)
            if self.replica.twin:  # it may have freed a place that they share
                self._dispatcher.wake()
            # The shards get their next step before the clients get their tokens.
            await self._dispatcher.masks.grace()
            self._send_steps(link, epoch)
            await asyncio.sleep(0)
            began = monotonic()
            self._dispatcher.deliver(plan, result, sampled, self._token_times)
            seconds = monotonic() - began + self._dispatcher.take_round_seconds()
            self._metrics.steps[plan.method].decode.observe(seconds)

    def _send_steps(self, link: ShardLink, epoch: int) -> None:
        while True:
            began = monotonic()
            plan = self._scheduler.plan(self.replica, began)
            joined = self._dispatcher.note_admissions()
            if plan is None:
                return
            for slot, adapter in plan.adapter_loads.items():
                link.send(messages.adapter_command(slot, adapter))
            link.send(messages.step_command(plan, epoch))
            self._sent_at.append(monotonic())
            self._metrics.sent(plan)
            if joined:
                self._metrics.concat_duration.observe(monotonic() - began)

    def _record(self, plan: Plan, result: pb.StepResult) -> list[Sampled]:
        now = monotonic()
        counts = list(result.token_counts)
        sampled = steps.record(self.replica, counts, list(result.token_ids), now)
        self._dispatcher.request_masks(plan)
        timings = self._metrics.steps[plan.method]
        timings.success.value += 1
        began = max(self._sent_at.popleft(), self._last_result_at)
        if self._dispatcher.tracing and (batch := self._batches.note_step(plan, began, now)):
            self._dispatcher.link(batch, plan.sequences)
        timings.duration.observe(now - began)
        timings.forward.observe(result.forward_seconds)
        timings.filter.observe(monotonic() - now)
        self._metrics.sampled(counts)
        self._last_result_at = now
        return sampled

    async def _wait_for_news(self) -> None:
        deadline = None if self.replica.members else self._scheduler.delay_ends
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline and deadline - monotonic()):
                await self._news.wait()

    def _recover(self, loss: ShardsLost) -> bool:
        for plan in self.replica.in_flight:
            self._metrics.steps[plan.method].failure.value += 1
        stalled = max(self._sent_at[0], self._last_result_at) if self._sent_at else monotonic()
        self._sent_at.clear()
        restarts = self._judge(self.replica, loss, stalled, self._dispatcher.fail_sequence)
        if restarts:
            log.warning("%s. Restarting, to replay %d sequences", loss, len(self.replica.members))
        else:
            self.replica.set_aside()
        self._scheduler.explain_queue(stalled)
        self._metrics.restarts.value += 1
        if loss.out_of_memory:
            log.warning("For now, steps hold %d prompt tokens", self.replica.prefill_budget.tokens)
        self._dispatcher.wake()  # other replicas may take its sequences
        return restarts
