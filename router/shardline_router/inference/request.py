"""One call to a model, from a client or from a pipeline, and where its time has gone."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from shardline_router.errors import RequestError
from shardline_router.inference.tensors import Tensors
from shardline_router.scheduling.batcher import Job
from shardline_router.scheduling.critical_path import critical_path
from shardline_router.scheduling.timeline import Stage
from shardline_router.telemetry.request_trace import BatchSpan, Identity, Progress, RequestTrace


@dataclass(eq=False, slots=True)
class Inference:
    """The caller sets the first group of fields, and the model the rest."""

    trace: RequestTrace | None = None  # None for a pipeline's step
    parameters: Mapping[str, Any] = field(default_factory=dict)
    priority: int = 0
    queue_timeout: float | None = None  # seconds; it can only shorten the model's
    inside: tuple[str, ...] = ()  # the pipelines that wait for it, outermost first
    identity: Identity = Identity()  # its trace's, if it has one  # noqa: RUF009
    on_part: Callable[[Tensors], Awaitable[None]] | None = None  # takes text as it is generated

    model: str = ""
    arrived: float = field(default_factory=monotonic)
    ended: float | None = None
    complete: bool = False
    error: RequestError | None = None
    stage: Stage = Stage.VALIDATION  # of its time outside the batcher and its calls
    counts: dict[str, int] = field(default_factory=dict)
    job: Job[Any] | None = None
    calls: list["Inference"] = field(default_factory=list)
    batches: list[BatchSpan] = field(default_factory=list)
    stages: Mapping[str, float] | None = None  # set at its end

    def __post_init__(self) -> None:
        if self.trace:
            self.arrived, self.identity = self.trace.arrived, self.trace.identity

    @property
    def prompt_tokens(self) -> int:
        """Of its rows, or of those of all its calls. In a batch it has a share of those."""
        if self.job:
            return self.counts.get("prompt_tokens", 0)
        return sum(call.prompt_tokens for call in self.calls)

    def progress(self, now: float | None = None) -> Progress:
        """The time of the calls on its critical path is named `model.stage`."""
        now = now or self.ended or monotonic()
        stages, stage = self._own(now)
        calls = self.calls
        if calls and self.ended:  # it did not wait for those that outlast it
            calls = [call for call in calls if call.ended]
        if len(calls) > 1:
            calls = critical_path((call.arrived, call.ended or now, call) for call in calls)
        for call in calls:
            spent = call.stages or call.progress(now).stages
            stages[Stage.COMPUTE if self.job else self.stage] -= sum(spent.values())
            for name, seconds in spent.items():
                step = call.model + "." + name
                stages[step] = stages.get(step, 0.0) + seconds
        return Progress(stages, stage, self.counts, None, self.batches)

    def _own(self, now: float) -> tuple[dict[str, float], Stage]:
        if not (self.job and self.job.parts):
            return {self.stage: now - self.arrived}, self.stage
        spent, stage = min(  # of the part that ends last
            (part.progress(now) for part in reversed(self.job.parts)),
            key=lambda timed: timed[0].get(Stage.DELIVERY, 0.0),
        )
        stages: dict[str, float] = {Stage.VALIDATION: self.job.parts[0].submitted - self.arrived}
        stages.update(spent.items())
        return stages, stage
