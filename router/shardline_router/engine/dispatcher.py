"""The requests in progress: takes them in, hands them their tokens, and counts their outcomes."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic

from shardline_proto import shard_pb2 as pb
from shardline_router.engine.masks import Masks
from shardline_router.engine.output import Output, TextStream, TextStreams
from shardline_router.engine.request_state import Readers, RequestState
from shardline_router.engine.token_times import TokenTimes
from shardline_router.errors import (
    GenerationError,
    QueueTimeout,
    RequestError,
    Unavailable,
    log_defect,
)
from shardline_router.request import Request
from shardline_router.scheduling.plan import Plan, Sampled
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.telemetry.metrics import Metrics
from shardline_router.telemetry.recorder import Recorder
from shardline_router.telemetry.request_trace import PIPELINE_STEP, SUCCESS, BatchSpan, RequestTrace
from shardline_router.transport.messages import top_tokens

LOADING, DRAINING = "loading", "draining"


class Dispatcher:
    """`wake` is called whenever the scheduler may have something new to plan."""

    def __init__(
        self, scheduler: Scheduler, metrics: Metrics, recorder: Recorder, wake: Callable[[], None]
    ) -> None:
        self.refusal: str | None = LOADING  # why no request is taken, if none is
        self.masks = Masks(wake, self.fail_sequence)
        self._scheduler = scheduler
        self._metrics = metrics
        self._recorder = recorder
        self.tracing = recorder.tracing
        self.wake = wake
        self._text_streams: TextStreams | None = None
        self._open: set[RequestState] = set()
        self._readers = Readers()
        self._idle = asyncio.Event()
        self._outputs: dict[Sequence, Output] = {}  # of the sequences that still owe tokens

    def open(self, text_streams: TextStreams) -> None:
        self._text_streams = text_streams
        if self.refusal == LOADING:
            self.refusal = None

    async def drain(self) -> None:
        """Refuse new requests, apart from the steps of pipelines, and wait for the others."""
        self.refusal = DRAINING
        while self._open:
            self._idle.clear()
            await self._idle.wait()

    def close(self, reason: str) -> None:
        """Refuse new requests, and fail the others."""
        self.refusal = reason
        for generation in self._open:
            self._fail(generation, Unavailable.because(reason))

    @contextmanager
    def reserve(self, sequences: int, trace: RequestTrace) -> Iterator[RequestState]:
        self._metrics.requests.count.value += 1
        generation = RequestState(self._submit, self._readers, trace.arrived)
        self._open.add(generation)
        self._recorder.begin(trace, partial(generation.progress, self._scheduler.queue))
        failure = "dropped"
        try:
            finishing = self._text_streams and (self.refusal, trace.route) == (
                DRAINING,
                PIPELINE_STEP,
            )
            if self.refusal and not finishing:
                raise Unavailable.because(self.refusal)
            self._scheduler.reserve(sequences)
            generation.reserved = sequences
            yield generation
        except RequestError as error:
            generation.error = generation.error or error
            raise
        except Exception:
            failure = "incomplete"
            raise
        finally:
            self._release(generation)
            self._open.remove(generation)
            self._idle.set()
            if generation.complete:
                outcome = SUCCESS
                self._metrics.requests.succeeded(generation.timing, generation.generated)
            else:
                outcome = generation.error.kind if generation.error else failure
                self._metrics.requests.failure[outcome].value += 1
            self._recorder.end(trace, outcome, generation.error)

    def note_admissions(self) -> bool:
        """Return whether any newcomer has joined running sequences."""
        admissions = self._scheduler.take_admissions()
        for admission in admissions:
            self._metrics.admitted(admission)
            for sequence in admission.sequences:
                self._outputs[sequence].generation.stop_timeout()
        if admissions:
            self.wake()  # they may have gone to another replica
        return any(admission.concat for admission in admissions)

    def link(self, batch: BatchSpan, sequences: list[Sequence]) -> None:
        """Have their requests' traces link to the batch."""
        for sequence in sequences:
            if output := self._outputs.get(sequence):
                output.generation.batches[batch] = None

    def request_masks(self, plan: Plan) -> None:
        """For the constrained sequences that a step has just advanced."""
        for row in plan.masks:
            if not (sequence := plan.sequences[row]).ended:
                self.masks.request(sequence, self._outputs[sequence])

    def deliver(
        self, plan: Plan, result: pb.StepResult, sampled: list[Sampled], times: TokenTimes
    ) -> None:
        details = {each.chunk: each for each in result.details}
        for row, detail in details.items():
            sequence = plan.sequences[row]
            if detail.error:
                self.fail_sequence(sequence, GenerationError(detail.error))
            elif detail.prompt_logprobs and sequence in self._outputs:
                self._outputs[sequence].add_scores(plan.starts[row], detail)
        token_ids, logprobs = list(result.token_ids), list(result.logprobs)
        now, last_step_at, unwanted = monotonic(), times.last_step_at, 0
        for sequence, row, offset, nth, reason in sampled:
            output = self._outputs.get(sequence)
            if output is None:
                unwanted += 1
                continue
            top = top_tokens(details[row].top[nth]) if row in details and details[row].top else ()
            try:
                if output.add_token(token_ids[offset], logprobs[offset], top, reason):
                    self._end(sequence)
            except Exception as error:
                self.fail_sequence(sequence, error)
            if output.last_token_at != last_step_at:
                times.count_other(output, now)
            output.last_token_at = now
        times.end_step(len(sampled) - unwanted, now)

    def fail_sequence(self, sequence: Sequence, error: Exception) -> None:
        """Fail its whole request, and no other."""
        if not isinstance(error, RequestError):
            log_defect(error)
            error = GenerationError(f"the router failed with {type(error).__name__}")
        if output := self._outputs.get(sequence):
            self._fail(output.generation, error)

    def _submit(self, generation: RequestState, request: Request) -> None:
        assert self._text_streams is not None
        if generation.error:
            raise generation.error
        assert len(request.candidates) <= generation.reserved
        texts = [self._text_streams.stream(request, candidate) for candidate in request.candidates]
        now = monotonic()
        sequences = [Sequence(request, candidate, now) for candidate in request.candidates]
        self._release(generation)
        try:
            self._scheduler.submit(sequences, now)
            self._accept(generation, sequences, texts)
        finally:
            self.note_admissions()  # a refusal, too, may have admitted others
            self.wake()

    def _accept(
        self, generation: RequestState, sequences: list[Sequence], texts: list[TextStream]
    ) -> None:
        generation.sequences = sequences
        generation.unfinished = len(sequences)
        generation.generated = [0] * len(sequences)
        self._metrics.requests.accepted(sequences)
        for index, (sequence, text) in enumerate(zip(sequences, texts, strict=True)):
            self._outputs[sequence] = output = Output(generation, index, sequence, text)
            if sequence.request.grammar:
                self.masks.request(sequence, output)
        if timeout := self._scheduler.limits.queue_timeout:
            error = QueueTimeout(f"the request waited for {timeout:g} s (--queue-timeout)")
            loop = asyncio.get_running_loop()
            generation.timeout = loop.call_later(timeout, self._fail, generation, error)

    def _fail(self, generation: RequestState, error: RequestError) -> None:
        if generation.unfinished or not generation.sequences:
            generation.fail(generation.error or error)
            self._release(generation)

    def _release(self, generation: RequestState) -> None:
        """Give up whatever it still holds."""
        self._scheduler.unreserve(generation.reserved)
        generation.reserved = 0
        generation.stop_timeout()
        for sequence in generation.sequences:
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        self._outputs.pop(sequence, None)
        if not sequence.ended:
            self._scheduler.cancel(sequence, monotonic())
            self.wake()
