"""Every series of a generating model. docs/metrics.md is checked against this."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate, repeat
from operator import mul
from typing import TypeVar, get_args

from shardline_router.config import Limits
from shardline_router.scheduling.concat_policy import Admission
from shardline_router.scheduling.plan import Method, Plan
from shardline_router.scheduling.replica import Replica
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.scheduling.timeline import Stage
from shardline_router.telemetry.instruments import (
    Counter,
    Histogram,
    Instrument,
    Labels,
    MetricRegistry,
    Reading,
    Table,
)
from shardline_router.telemetry.request_trace import Timing

# Multiplied step by step, as TGI does, so that the `le` labels carry the same rounding.
DURATIONS = tuple(accumulate(repeat(1.5, 35), mul, initial=0.0001))[1:]
LATENCIES = (
    *(0.0005, 0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3),
    *(0.5, 0.75, 1, 1.5, 2, 3, 5, 7.5, 10, 20, 30, 60, 120, 300),
)
BATCH_SIZES = range(1, 1025)
FAILURES = (
    *("validation", "overloaded", "template", "generation", "incomplete", "dropped"),
    *("unavailable", "timeout"),
)
CONCAT_REASONS = ("backpressure", "wait_exceeded", "chunking")
STANDBY = "What waits beyond a limit on load, for its key's share"
TALLIES = (
    ("shardline_preemptions_total", "Sequences that gave up their blocks", "preemptions"),
    ("shardline_prompt_tokens_total", "Prompt tokens of sequences that started", "prompt_tokens"),
    ("shardline_cached_tokens_total", "Those that came from the prefix cache", "cached_tokens"),
    ("shardline_draft_tokens_total", "Guesses checked under --speculate", "drafted_tokens"),
    ("shardline_accepted_drafts_total", "Those that were right", "accepted_drafts"),
    ("shardline_encoded_image_tokens_total", "Embeddings made of images", "encoded_image_tokens"),
)

AnyInstrument = TypeVar("AnyInstrument", bound=Instrument)


def hundredths(limit: int) -> Iterable[float]:
    return (limit / 100 * step for step in range(1, 101))


class Series:
    """Declares instruments that share a registry and some labels."""

    def __init__(self, registry: MetricRegistry, **labels: str) -> None:
        self._registry = registry
        self._labels = labels

    def labelled(self, **labels: str) -> "Series":
        return Series(self._registry, **self._labels, **labels)

    def counter(self, name: str, meaning: str) -> Counter:
        return self._add(name, meaning, Counter())

    def histogram(self, name: str, meaning: str, bounds: Iterable[float] = DURATIONS) -> Histogram:
        return self._add(name, meaning, Histogram(bounds))

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self._add(name, meaning, Reading("gauge", read))

    def info(self, name: str, meaning: str, labels: Callable[[], Labels]) -> None:
        self._add(name, meaning, Reading("gauge", lambda: 1, labels))

    def total(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self._add(name, meaning, Reading("counter", read))

    def table(
        self, name: str, meaning: str, kind: str, read: Callable[[], Iterable[tuple[Labels, float]]]
    ) -> None:
        self._add(name, meaning, Table(kind, read))

    def _add(self, name: str, meaning: str, instrument: AnyInstrument) -> AnyInstrument:
        self._registry.add(name, meaning, self._labels, instrument)
        return instrument


class RequestMetrics:
    def __init__(self, series: Series, limits: Limits) -> None:
        self.count = series.counter("tgi_request_count", "Requests received")
        self.success = series.counter("tgi_request_success", "Requests that ran to their end")
        self.failure = {
            kind: series.labelled(err=kind).counter("tgi_request_failure", "Requests that did not")
            for kind in FAILURES
        }
        histogram = series.histogram
        self.duration = histogram("tgi_request_duration", "Arrival to end, on success")
        self.validation = histogram("tgi_request_validation_duration", "Arrival to the queue")
        self.queue = histogram("tgi_request_queue_duration", "The queue to a place in the batch")
        self.inference = histogram("tgi_request_inference_duration", "That place to the end")
        self.per_token = histogram(
            "tgi_request_mean_time_per_token_duration", "Inference time over generated tokens"
        )
        self.input_length = histogram("tgi_request_input_length", "Tokens of each prompt")
        self.max_new_tokens = histogram("tgi_request_max_new_tokens", "Tokens each may generate")
        self.generated_tokens = histogram("tgi_request_generated_tokens", "Tokens each generated")
        self.first_token = histogram(
            "shardline_first_token_seconds", "Arrival to a request's first token", LATENCIES
        )
        self.between_tokens = histogram(
            "shardline_between_tokens_seconds", "One token of a sequence to its next", LATENCIES
        )
        self.tokens = series.counter("shardline_generated_tokens_total", "Tokens generated")
        self.fit_buckets(limits)

    def accepted(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.input_length.observe(sequence.prompt_length)
            self.max_new_tokens.observe(sequence.max_length - sequence.prompt_length)

    def succeeded(self, timing: Timing, generated: list[int]) -> None:
        self.success.value += 1
        self.duration.observe(sum(timing))
        self.validation.observe(timing.validation)
        self.queue.observe(timing.queue)
        self.inference.observe(timing.inference)
        self.per_token.observe(timing.inference / max(generated))
        for count in generated:
            self.generated_tokens.observe(count)

    def fit_buckets(self, limits: Limits) -> None:
        self.input_length.reset(hundredths(limits.max_input_tokens))
        self.max_new_tokens.reset(hundredths(limits.max_total_tokens))
        self.generated_tokens.reset(hundredths(limits.max_total_tokens))


class StepMetrics:
    """Those of one `method`: a step is a prefill if it holds any prompt token."""

    def __init__(self, series: Series) -> None:
        self.count = series.counter("tgi_batch_inference_count", "Steps sent")
        self.success = series.counter("tgi_batch_inference_success", "Steps completed")
        self.failure = series.counter("tgi_batch_inference_failure", "Steps lost with the shards")
        histogram = series.histogram
        self.duration = histogram("tgi_batch_inference_duration", "A step, as the router sees it")
        self.forward = histogram("tgi_batch_forward_duration", "A step's model time in the shards")
        self.decode = histogram("tgi_batch_decode_duration", "Turning a step's tokens into text")
        self.filter = histogram("tgi_batch_filter_duration", "Recording them and freeing places")


class Metrics:
    def __init__(self, series: Series, scheduler: Scheduler, speculate: int, model: str) -> None:
        limits = scheduler.limits
        self.requests = RequestMetrics(series, limits)
        self.steps = {each: StepMetrics(series.labelled(method=each)) for each in get_args(Method)}
        self._concat = {
            reason: series.labelled(reason=reason).counter(
                "tgi_batch_concat", "Admissions beside running sequences"
            )
            for reason in CONCAT_REASONS
        }
        self.concat_duration = series.labelled(method="decode").histogram(
            "tgi_batch_concat_duration", "Planning a step in which newcomers join running sequences"
        )
        self._next_size = series.histogram(
            "tgi_batch_next_size", "Sequences admitted together", BATCH_SIZES
        )
        self._skipped_tokens = series.histogram(
            "tgi_request_skipped_tokens",
            "Drafts accepted, for each sequence and step",
            range(speculate + 1),
        )
        self._step_size = series.histogram(
            "shardline_step_sequences",
            "Sequences in each step sent",
            sorted({*(2**power for power in range(11)), limits.max_batch_size or 1}),
        )
        self.restarts = series.counter("shardline_restarts_total", "Restarts of a replica")
        _declare_load(series, scheduler)
        _declare_waits(series, scheduler)
        _declare_for_gateways(series.labelled(model_name=model), scheduler)
        for index in range(len(scheduler.replicas)):  # an update puts another in its place
            replica = partial(scheduler.replicas.__getitem__, index)
            _declare_replica(series.labelled(replica=str(index)), replica)

    def sent(self, plan: Plan) -> None:
        self.steps[plan.method].count.value += 1
        self._step_size.observe(len(plan.sequences))

    def sampled(self, token_counts: list[int]) -> None:
        for count in set(token_counts) - {0}:
            self._skipped_tokens.observe(count - 1, times=token_counts.count(count))

    def admitted(self, admission: Admission) -> None:
        self._next_size.observe(len(admission.sequences))
        if admission.concat:
            self._concat[admission.concat].value += 1


def _declare_load(series: Series, scheduler: Scheduler) -> None:
    """With several replicas, each of these is their sum."""

    def summed(read: Callable[[Replica], float]) -> Callable[[], float]:
        return lambda: sum(map(read, scheduler.replicas))

    def total(field: str) -> float:
        return sum(getattr(tally, field) for tally in {each.tally for each in scheduler.replicas})

    used = summed(lambda replica: replica.cache.blocks_in_use * replica.capacity.block_size)
    size = summed(lambda replica: replica.blocks * replica.capacity.block_size)
    held = summed(lambda replica: sum(len(sequence.tokens) for sequence in replica.members))
    gauge = series.gauge
    gauge("tgi_queue_size", "Sequences that wait", lambda: scheduler.queued)
    gauge("tgi_batch_current_size", "Sequences that hold a place", lambda: scheduler.placed)
    gauge("tgi_batch_current_max_tokens", "Cache blocks in use, in tokens", used)
    gauge("tgi_batch_total_tokens", "Tokens of the sequences that hold a place", held)
    gauge("tgi_batch_max_total_tokens", "The size of the cache, in tokens", size)
    gauge(
        "shardline_concurrent_sequences",
        "Sequences under --max-concurrent-requests",
        lambda: scheduler.concurrent,
    )
    states = summed(lambda replica: replica.capacity.states)
    in_use = summed(lambda replica: replica.cache.states.pool.in_use if replica.cache.states else 0)
    gauge("shardline_recurrent_states", "The states that a hybrid model has room for", states)
    gauge("shardline_recurrent_states_used", "Those that sequences hold", in_use)
    gauge("shardline_standby", STANDBY, lambda: scheduler.standby)
    for name, meaning, field in TALLIES:
        series.total(name, meaning, partial(total, field))


def _declare_waits(series: Series, scheduler: Scheduler) -> None:
    def limits() -> Iterable[tuple[Labels, float]]:
        for name in ("max_concurrent_requests", "max_queued_requests", "max_batch_size"):
            if (limit := getattr(scheduler.limits, name)) is not None:
                yield {"flag": name.replace("_", "-")}, limit

    for stage in Stage:
        if stage.in_queue:
            series.labelled(reason=stage).gauge(
                "shardline_waiting_sequences",
                "The queue, under what holds back its head",
                partial(scheduler.queue.held_by, stage),
            )
    series.table("shardline_limit", "A limit that is set", "gauge", limits)


def _declare_for_gateways(series: Series, scheduler: Scheduler) -> None:
    """The Kubernetes inference gateway routes by these names unless it is told others."""
    replicas = scheduler.replicas

    def blocks() -> int:
        return sum(replica.blocks for replica in replicas)

    def usage() -> float:
        shares = [replica.cache.usage for replica in replicas if not replica.is_set_aside]
        return sum(shares) / max(len(shares), 1)

    def shape() -> Labels:
        return {"block_size": str(replicas[0].capacity.block_size), "num_gpu_blocks": str(blocks())}

    series.gauge("vllm:num_requests_waiting", "As tgi_queue_size", lambda: scheduler.queued)
    series.gauge("vllm:num_requests_running", "As tgi_batch_current_size", lambda: scheduler.placed)
    series.gauge(
        "vllm:kv_cache_usage_perc",
        "The share of the cache in use, from 0 to 1",
        usage,
    )
    series.info("vllm:cache_config_info", "The shape of the cache", shape)


def declare_standing(series: Series, up: Callable[[], bool], set_aside: Callable[[], bool]) -> None:
    """For a replica of any kind of model."""
    series.gauge("shardline_replica_up", "1 while a replica's shards serve", up)
    series.gauge("shardline_replica_set_aside", "1 from its last restart to its return", set_aside)


def _declare_replica(series: Series, replica: Callable[[], Replica]) -> None:
    declare_standing(series, lambda: replica().up, lambda: replica().is_set_aside)
    series.gauge(
        "shardline_replica_batch_size",
        "Sequences that hold a place on a replica",
        lambda: len(replica().members),
    )
    series.gauge(
        "shardline_replica_prefill_budget_tokens",
        "The most prompt tokens in its steps; running out of memory lowers it for a while",
        lambda: replica().prefill_budget.tokens,
    )
