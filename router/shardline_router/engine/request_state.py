"""One request inside the engine: its sequences, its unread tokens and its outcome."""

import asyncio
from collections.abc import Callable
from time import monotonic

from shardline_router.engine.pacing import Turns
from shardline_router.errors import RequestError
from shardline_router.events import Token
from shardline_router.request import Request
from shardline_router.scheduling.queue import WaitQueue
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.timeline import Stage
from shardline_router.telemetry.request_trace import BatchSpan, Progress, RequestTrace, Timing
from shardline_router.transport.weights import ServedWeights

_STAGES = tuple(Stage)  # iterating an enum is slow


class RequestState:
    """Implements TokenStream. Unread tokens are bounded by the request's own limits."""

    def __init__(
        self,
        trace: RequestTrace,
        submit: Callable[["RequestState", Request], None],
        queue: WaitQueue[Sequence],
        turns: Turns,
    ) -> None:
        self.trace: RequestTrace | None = trace
        self.identity = trace.identity
        self.arrived = trace.arrived
        self.first_token: float | None = None  # seconds after that
        self.batches: dict[BatchSpan, None] = {}  # that it ran in, in order
        self.reserved = 0  # sequences counted as being validated
        self.sequences: list[Sequence] = []
        self.weights: ServedWeights | None = None  # that answer it
        self.unfinished = 0
        self.is_streamed = True
        self.generated: list[int] = []  # tokens handed over, for each sequence
        self.error: RequestError | None = None
        self.timeout: asyncio.TimerHandle | None = None  # set while it can time out in the queue
        self._submit = submit
        self._queue = queue
        self._turns = turns
        self._loop = asyncio.get_running_loop()
        self._unread: list[Token] = []
        self._reader: asyncio.Future[None] | None = None

    def submit(self, request: Request) -> None:
        self._submit(self, request)

    async def admitted(self) -> None:
        while self.timeout or not (self.weights or self.error):
            await self._news()
        if self.error:
            raise self.error

    def __aiter__(self) -> "RequestState":
        return self

    async def __anext__(self) -> list[Token]:
        while not self._unread:
            if self.error:
                raise self.error
            if not self.unfinished:
                raise StopAsyncIteration
            await self._news()
        tokens, self._unread = self._unread, []
        return tokens

    @property
    def complete(self) -> bool:
        """Every token has been made and read."""
        return bool(self.sequences) and not (self.unfinished or self._unread or self.error)

    def progress(self) -> Progress:
        now, queue = monotonic(), self._queue
        if not self.sequences:
            return Progress({Stage.VALIDATION: now - self.arrived}, Stage.VALIDATION, {})
        last = self._last_to_end(now)
        stages, stage = self._stages(last, now), last.timeline.stage
        if stage.in_queue:  # its reasons are booked when it leaves the queue
            stage = last.lane.reasons.stage
            stages |= {Stage.QUEUE_STEP: 0.0, **queue.spent(last, now)}
        counts = {
            "sequences": len(self.sequences),
            "prompt_tokens": sum(each.prompt_length for each in self.sequences),
            "cached_tokens": sum(each.cached_tokens or 0 for each in self.sequences),
            "generated_tokens": sum(self.generated),
        }
        in_order: dict[str, float] = {each: stages[each] for each in _STAGES if each in stages}
        return Progress(in_order, stage, counts, self.first_token, self.batches)

    @property
    def timing(self) -> Timing:
        now = monotonic()
        stages = self._stages(self._last_to_end(now), now)
        validation = stages.pop(Stage.VALIDATION)
        stages.pop(Stage.DELIVERY, None)
        queue = sum(seconds for stage, seconds in stages.items() if stage.in_queue)
        return Timing(validation, queue, sum(stages.values()) - queue)

    @property
    def fingerprint(self) -> str:
        return (self.weights and self.weights.fingerprint) or ""

    def note_version(self) -> None:
        version = self.sequences[0].version if self.sequences else None
        if isinstance(version, ServedWeights) and not self.weights:
            self.weights = version
            if self.trace:
                self.trace.weights_headers = version.headers
            self.wake_soon()

    def add(self, tokens: list[Token]) -> None:
        """Some of one sequence's. The reader sees them once it is woken."""
        self._unread += tokens
        self.generated[tokens[-1].index] += len(tokens)
        if tokens[-1].finish_reason:
            self.unfinished -= 1

    def wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    def wake_soon(self) -> None:
        if self._reader and not self._reader.done():
            self._turns.add(self.wake)

    def fail(self, error: RequestError) -> None:
        self.error = self.error or error
        self.wake_soon()

    def stop_timeout(self) -> None:
        if self.timeout:
            self.timeout.cancel()
            self.timeout = None
            self.wake_soon()

    def _last_to_end(self, now: float) -> Sequence:
        """A request's stages are those of this sequence. Of several that run, the newest."""
        if len(self.sequences) == 1:
            return self.sequences[0]
        return min(
            reversed(self.sequences),
            key=lambda sequence: sequence.timeline.seconds(now).get(Stage.DELIVERY, 0.0),
        )

    def _stages(self, sequence: Sequence, now: float) -> dict[Stage, float]:
        validation = sequence.submitted - self.arrived
        return {Stage.VALIDATION: validation, **sequence.timeline.seconds(now)}

    def _news(self) -> asyncio.Future[None]:
        self._reader = self._loop.create_future()
        return self._reader
