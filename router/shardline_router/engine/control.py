"""What an operator can do to a running generator: pause it, and give it other weights."""

import logging
from time import monotonic
from typing import Literal

from shardline_checkpoint.errors import SetupError
from shardline_router.engine.dispatcher import Dispatcher
from shardline_router.engine.replicas import Replicas, until
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.timeline import Stage
from shardline_router.transport.link import Prepared
from shardline_router.transport.weights import ServedWeights

log = logging.getLogger(__name__)

PauseMode = Literal["wait", "keep", "abort"]


class Control:
    """A request is given a version of the weights when it is queued, and only replicas of that
    version take it. During a pause, or while no replica can serve, newcomers get none, and wait.
    """

    def __init__(self, scheduler: Scheduler, dispatcher: Dispatcher, replicas: Replicas) -> None:
        self.weights = replicas.first_weights  # the newest that serve
        self.source: dict[str, object] = {}  # for /info, once they are not the first
        self.is_paused = False
        self.is_holding = False  # the queue waits for an update
        self._scheduler = scheduler
        self._dispatcher = dispatcher
        self._replicas = replicas
        self._frozen: dict[Sequence, Stage] = {}  # each with the stage that it was in
        self._offer()

    async def pause(self, mode: PauseMode) -> None:
        """Return once no step runs, or at `resume`."""
        scheduler, self.is_paused = self._scheduler, True
        self._thaw()
        self._offer()
        if mode == "abort":
            self._dispatcher.abort("an operator paused it, and ended its requests")
        scheduler.is_frozen = mode == "keep"
        scheduler.explain_queue(monotonic())
        await until(lambda: not self.is_paused or self._is_still())
        for replica in scheduler.replicas if scheduler.is_frozen else ():
            for sequence in replica.members:
                self._frozen.setdefault(sequence, sequence.timeline.stage)
                sequence.timeline.enter(Stage.PAUSED, monotonic())

    def resume(self) -> None:
        self.is_paused = False
        self._thaw()
        self._offer()

    def forget_prefixes(self) -> None:
        for replica in self._scheduler.replicas:
            replica.cache.forget_prefixes()

    async def update(
        self, source: str, revision: str | None, label: str | None, beside: bool | None
    ) -> None:
        """Raises SetupError; `weights` then says which serve. It must not be cancelled."""
        if self._scheduler.is_frozen and self._has_decided_work():
            raise SetupError(
                "requests are paused in mid-reply, and must end on the weights that began them: "
                "/resume, or /pause?mode=wait"
            )
        tokens = self._scheduler.limits.max_batch_total_tokens or 0
        cache = tokens, self._scheduler.replicas[0].capacity.states
        prepared = await self._replicas.replacer(0).prepare(source, revision, cache)
        beside = prepared.fit_beside if beside is None else beside
        try:
            await self._update(prepared, ServedWeights(label), source, beside)
        finally:
            await self._replicas.replacer(0).release()

    async def _update(
        self, prepared: Prepared, weights: ServedWeights, source: str, beside: bool
    ) -> None:
        def switch() -> None:
            self.weights, self.is_holding = weights, False
            self.source = {"weights_source": source, "model_sha": prepared.sha}
            self._offer()

        replicas, others = self._replicas, self._scheduler.replicas[1:]
        self.is_holding = not (beside or any(replica.up for replica in others))
        way = "beside the old" if beside else "replica by replica"
        log.info("Loading %r %s", source, "while the queue waits" if self.is_holding else way)
        self._offer()
        try:
            await replicas.replace(0, weights, prepared.id, beside, on_trial=switch)
        finally:
            self.is_holding = False
            self._offer()
        for index in range(1, len(others) + 1):
            await replicas.replace(index, weights, prepared.id, beside)
        log.info("Serving %r, whose weights are %.12s", source, weights.fingerprint)

    def _offer(self) -> None:
        version = None if self.is_paused or self.is_holding else self.weights
        self._scheduler.use(version, monotonic())
        self._dispatcher.note_versions()

    def _thaw(self) -> None:
        self._scheduler.is_frozen = False
        for sequence, stage in self._frozen.items():
            if sequence.timeline.stage is Stage.PAUSED:
                sequence.timeline.enter(stage, monotonic())
        self._frozen.clear()

    def _has_decided_work(self) -> bool:
        queue = self._scheduler.queue
        return bool(self._scheduler.placed or (queue and queue.head.version))

    def _is_still(self) -> bool:
        if any(replica.in_flight for replica in self._scheduler.replicas):
            return False
        return self._scheduler.is_frozen or not self._has_decided_work()
