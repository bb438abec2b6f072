"""An engine's open requests: gives their sequences to the scheduler, and them their tokens."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from time import monotonic

from shardline_proto import shard_pb2 as pb
from shardline_router.engine.lifecycle import LOADING, Lifecycle, charging, start_queue_timeout
from shardline_router.engine.masks import Masks
from shardline_router.engine.output import Output, TextStream, TextStreams
from shardline_router.engine.pacing import Rounds, Turns
from shardline_router.engine.request_state import RequestState
from shardline_router.engine.token_times import TokenTimes
from shardline_router.errors import (
    GenerationError,
    InvalidRequest,
    RequestError,
    Unavailable,
    log_defect,
)
from shardline_router.events import FinishReason, TopTokens
from shardline_router.request import Request
from shardline_router.scheduling.accounts import Key
from shardline_router.scheduling.plan import Plan, Sampled
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.timeline import GENERATION_STAGES
from shardline_router.telemetry.journal import Telemetry
from shardline_router.telemetry.metrics import Metrics
from shardline_router.telemetry.request_trace import SUCCESS, BatchSpan, RequestTrace
from shardline_router.transport.messages import top_tokens

IMMINENT_SECONDS = 0.5


class Dispatcher(Lifecycle[RequestState]):
    """`wake` is called whenever the scheduler may have something new to plan."""

    def __init__(
        self,
        name: str,
        telemetry: Telemetry,
        scheduler: Scheduler,
        metrics: Metrics,
        wake: Callable[[], None],
        longest_hold: float,
    ) -> None:
        super().__init__(name, telemetry, GENERATION_STAGES)
        self.masks = Masks(wake, self.fail_sequence)
        self._scheduler = scheduler
        self._metrics = metrics
        self.tracing = telemetry.journal.tracer is not None
        self.wake = wake
        self.text_streams: TextStreams | None = None  # until the model has loaded
        self._turns = Turns()
        self._round_seconds = 0.0  # spent making text, and not yet reported
        self._rounds = Rounds(self._turns, self._hand_over, longest_hold)
        self._validating: dict[RequestState, None] = {}  # oldest first
        self._outputs: dict[Sequence, Output] = {}  # of the sequences that still owe tokens

    @contextmanager
    def reserve(self, sequences: int, trace: RequestTrace) -> Iterator[RequestState]:
        self._metrics.requests.count.value += 1
        state = RequestState(trace, self._submit, self._scheduler.queue, self._turns)
        raised = None
        try:
            self.admit(state, sequences)
            yield state
        except Exception as error:
            raised = error
            raise
        finally:
            self._release(state)
            self.record(trace, report := self.end(state, raised))
            if report.outcome == SUCCESS:
                self._metrics.requests.succeeded(state.timing, state.generated)
            else:
                self._metrics.requests.failure[report.outcome].value += 1

    def note_admissions(self) -> bool:
        """Return whether any newcomer has joined running sequences."""
        admissions = self._scheduler.take_admissions()
        for admission in admissions:
            self._metrics.admitted(admission)
            for sequence in admission.sequences:
                self._outputs[sequence].state.stop_timeout()
        if admissions:
            self.wake()  # they may have gone to another replica
        return any(admission.concat for admission in admissions)

    def note_versions(self) -> None:
        """The scheduler has given a version to the requests that waited for one."""
        for state in self._open:
            state.note_version()
        self.wake()

    def abort(self, reason: str) -> None:
        """Fail the requests that have been given a version."""
        for state in self._open:
            if state.weights:
                self._fail(state, Unavailable.because(reason))

    def link(self, batch: BatchSpan, sequences: list[Sequence]) -> None:
        """Have their requests' traces link to the batch."""
        for sequence in sequences:
            if output := self._outputs.get(sequence):
                output.state.batches[batch] = None

    def request_masks(self, plan: Plan) -> None:
        """For the constrained sequences that a step has just advanced."""
        for chunk in plan.masks:
            if not (sequence := plan.sequences[chunk]).ended:
                self.masks.request(sequence, self._outputs[sequence])

    def deliver(
        self, plan: Plan, result: pb.StepResult, sampled: list[Sampled], times: TokenTimes
    ) -> None:
        details = {each.chunk: each for each in result.details}
        for chunk, detail in details.items():
            sequence = plan.sequences[chunk]
            if detail.error:
                self.fail_sequence(sequence, GenerationError(detail.error))
            elif detail.prompt_logprobs and sequence in self._outputs:
                self._outputs[sequence].add_scores(plan.starts[chunk], detail)
        logprobs = list(result.logprobs)
        now, last_step_at, unwanted = monotonic(), times.last_step_at, 0
        advanced: dict[Output, None] = {}
        for sequence, chunk, offset, nth, reason in sampled:
            output = self._outputs.get(sequence)
            if output is None:
                unwanted += 1
                continue
            if output.may_hold and not reason:
                output.hold(logprobs[offset])
            else:
                tops = details[chunk].top if chunk in details else ()
                self._add_next(
                    output, logprobs[offset], top_tokens(tops[nth]) if tops else (), reason
                )
            if output.last_token_at != last_step_at:
                times.count_other(output, now)
            output.last_token_at = now
            advanced[output] = None
        self._rounds.include(advanced)
        times.end_step(len(sampled) - unwanted, now)

    def take_round_seconds(self) -> float:
        """The time that held tokens have taken to become text, since the last call."""
        seconds, self._round_seconds = self._round_seconds, 0.0
        return seconds

    def fail_sequence(self, sequence: Sequence, error: Exception) -> None:
        """Fail its whole request, and no other."""
        if not isinstance(error, RequestError):
            log_defect(error)
            error = GenerationError(f"the router failed with {type(error).__name__}")
        if output := self._outputs.get(sequence):
            self._fail(output.state, error)

    def _add_next(
        self, output: Output, logprob: float, top: TopTokens, reason: FinishReason | None
    ) -> None:
        try:
            token = output.add_next(logprob, top, reason)
        except Exception as error:
            self.fail_sequence(output.sequence, error)
            return
        if token.finish_reason:
            self._end(output.sequence)
        if token.finish_reason or token.prompt:  # the first and the last wait for no round
            output.state.wake_soon()

    def _add_held(self, output: Output) -> None:
        try:
            output.add_held()
        except Exception as error:
            self.fail_sequence(output.sequence, error)

    def _hand_over(self, output: Output) -> None:
        began = monotonic()
        self._add_held(output)
        self._round_seconds += monotonic() - began
        if output.state.is_streamed:
            output.state.wake()

    def _reserve(self, state: RequestState, places: int) -> None:
        if self.text_streams is None:
            raise Unavailable.because(self.refusal or LOADING)
        self._scheduler.reserve(places, state.identity.key, self._imminent())
        state.reserved = places
        self._validating[state] = None

    def _imminent(self) -> dict[Key, int]:
        """What is being validated, but for slow requests, which must not shut the others out."""
        found: Counter[Key] = Counter()
        if self._scheduler.limits.max_queued_requests is not None:
            since = monotonic() - IMMINENT_SECONDS
            for state in takewhile(lambda each: each.arrived > since, reversed(self._validating)):
                found[state.identity.key] += state.reserved
        return found

    def _submit(self, state: RequestState, request: Request) -> None:
        assert self.text_streams is not None
        if state.error:
            raise state.error
        assert len(request.candidates) <= state.reserved
        if request.score_prompt and request.candidates[0].start_id is not None:
            raise InvalidRequest("the prompt of an encoder-decoder has no logprobs")
        if key := state.identity.key:
            request = key.restrict(request)
        texts = [self.text_streams.stream(request, candidate) for candidate in request.candidates]
        now = monotonic()
        sequences = [Sequence(request, candidate, now, key) for candidate in request.candidates]
        self._release(state)
        # The samples of one prompt share its ids, and it is paid for once.
        prompts = {id(each.prompt_ids): len(each.prompt_ids) for each in request.candidates}
        try:
            with charging(state.identity, sum(prompts.values())):
                self._scheduler.submit(sequences, now)
            self._accept(state, sequences, texts)
        finally:
            self.note_admissions()  # a refusal, too, may have admitted others
            self.wake()

    def _accept(
        self, state: RequestState, sequences: list[Sequence], texts: list[TextStream]
    ) -> None:
        state.sequences = sequences
        state.note_version()
        state.unfinished = len(sequences)
        state.generated = [0] * len(sequences)
        if key := state.identity.key:
            key.follow(state, state.generated)
        self._metrics.requests.accepted(sequences)
        for index, (sequence, text) in enumerate(zip(sequences, texts, strict=True)):
            self._outputs[sequence] = output = Output(state, index, sequence, text)
            if sequence.request.grammar:
                self.masks.request(sequence, output)
        limit = self._scheduler.limits.queue_timeout
        state.timeout = start_queue_timeout(partial(self._fail, state), limit)

    def _fail(self, state: RequestState, error: RequestError) -> None:
        if state.unfinished or not state.sequences:
            state.fail(error)
            self._release(state)

    def _release(self, state: RequestState) -> None:
        self._scheduler.unreserve(state.reserved, state.identity.key)
        state.reserved = 0
        self._validating.pop(state, None)
        state.stop_timeout()
        for sequence in state.sequences:
            self._end(sequence)

    def _end(self, sequence: Sequence) -> None:
        if output := self._outputs.get(sequence):
            self._add_held(output)  # so that all its tokens are counted, and precede any error
        self._outputs.pop(sequence, None)
        if not sequence.ended:
            self._scheduler.cancel(sequence, monotonic())
            self.wake()
