"""One request as operators see it: where it came from and where its time went, never its text."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from random import Random
from time import monotonic
from typing import NamedTuple

from shardline_router.scheduling.accounts import Key

RUNNING = "running"
PIPELINE_STEP = "pipeline step"  # the route of a call that a pipeline makes
SUCCESS = "success"  # any other outcome is an `err` of tgi_request_failure

_KEPT = {b"traceparent", b"tracestate", b"x-request-id"}  # of a client's headers
_HEADER_CHARACTERS = 512
_IDS = Random()  # ids are no secret, but a pipeline that seeds `random` must not repeat them


class Identity(NamedTuple):
    """Who a request is from. A pipeline's step has the key of the request to the pipeline."""

    key: Key = None
    is_step: bool = False


@dataclass(eq=False, slots=True)
class BatchSpan:
    """Consecutive steps of one kind over the same members. Made only while traces are sent."""

    attributes: Mapping[str, str | int]
    began: float
    ended: float
    steps: int = 1
    span: object = None  # set once it is exported, and then it takes no more steps


class Progress(NamedTuple):
    """What a model knows of a request at one moment."""

    stages: Mapping[str, float]  # seconds, in order; they do not overlap, and begin at its arrival
    stage: str  # the one that it is in
    counts: Mapping[str, int]  # sizes, such as prompt_tokens or rows
    first_token: float | None = None  # seconds from its arrival
    batches: Collection[BatchSpan] = ()

    @property
    def total(self) -> float:
        return sum(self.stages.values())


class Timing(NamedTuple):
    """Seconds that a request has spent in each stage."""

    validation: float
    queue: float
    inference: float


class Report(NamedTuple):
    model: str
    outcome: str
    progress: Progress
    reason: str | None = None  # which limit or state turned it away


@dataclass(eq=False, slots=True)
class RequestTrace:
    route: str = ""  # as declared, not as the client spelled it
    client_headers: Mapping[str, str] = field(default_factory=dict)  # those in _KEPT
    identity: Identity = Identity()  # noqa: RUF009
    arrived: float = field(default_factory=monotonic)
    id: str = field(default_factory=lambda: _IDS.randbytes(12).hex())
    report: Report | None = None  # set at its end, if a model took it in
    id_headers: tuple[str, ...] = ("x-request-id",)  # those of its reply that carry `id`
    weights_headers: Mapping[str, str] = field(default_factory=dict)  # which version answers it

    @classmethod
    def of(cls, route: str, headers: Iterable[tuple[bytes, bytes]]) -> "RequestTrace":
        """`headers` are as ASGI gives them, with names in lower case."""
        kept = {}
        for name, text in headers:
            if name in _KEPT:
                kept[name.decode()] = text[:_HEADER_CHARACTERS].decode("latin-1")
        return cls(route, kept)

    def headers(self) -> dict[str, str]:
        """For its reply. The stages are there once it has ended."""
        ids = {**dict.fromkeys(self.id_headers, self.id), **self.weights_headers}
        if self.report is None:
            return ids
        progress = self.report.progress
        durations = milliseconds({**progress.stages, "total": progress.total})
        timing = ", ".join(f"{stage};dur={duration}" for stage, duration in durations.items())
        return ids | {"server-timing": timing}


def milliseconds(stages: Mapping[str, float]) -> dict[str, float]:
    """Without those that took no time."""
    return {stage: us / 1000 for stage, seconds in stages.items() if (us := round(1e6 * seconds))}


def summary(trace: RequestTrace, report: Report) -> dict[str, object]:
    """The fields of its log line, and of /debug/requests."""
    progress = report.progress
    fields: dict[str, object] = {
        "id": trace.id,
        "route": trace.route,
        "model": report.model,
        **({"key": key.name} if (key := trace.identity.key) else {}),
        "outcome": report.outcome,
        **progress.counts,
        "total_ms": round(1e6 * progress.total) / 1000,
        "stages_ms": milliseconds(progress.stages),
    }
    if progress.first_token is not None:
        fields["first_token_ms"] = round(1e6 * progress.first_token) / 1000
    if report.reason:
        fields["reason"] = report.reason
    if report.outcome == RUNNING:
        fields["stage"] = progress.stage
    return fields
