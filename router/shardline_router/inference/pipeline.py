"""A served model that is an async function of other served models."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from time import monotonic
from traceback import format_tb

from shardline_proto.functions import load_function
from shardline_router.config import Function, KeyConfig, PipelineConfig
from shardline_router.errors import (
    CannotServe,
    GenerationError,
    RequestError,
)
from shardline_router.inference.batching import Batching, Ticket
from shardline_router.inference.model import Model, RowModel
from shardline_router.inference.request import Inference
from shardline_router.inference.steps import Caller, PipelineFunction, declared
from shardline_router.inference.tensors import (
    Tensors,
    conform_outputs,
    join,
    row_count,
    same_rows,
    take,
)
from shardline_router.scheduling.accounts import Account
from shardline_router.scheduling.batcher import RowBatch
from shardline_router.scheduling.timeline import Stage
from shardline_router.telemetry.journal import Telemetry
from shardline_router.telemetry.request_trace import Identity

log = logging.getLogger(__name__)


class Pipeline(RowModel):
    """`models` are all that the server has, this one included."""

    def __init__(
        self, name: str, config: PipelineConfig, models: Mapping[str, Model], telemetry: Telemetry
    ) -> None:
        super().__init__(name, config.limits, telemetry, stages=())
        self.config = config
        self.signature = config.signature
        self._models = models
        if isinstance(config.body, Function):
            self.platform, self._own_stage = "python", Stage.COMPUTE
            self._function = _load(name, config.body)
        else:
            self.platform, self._own_stage = "ensemble", Stage.OVERHEAD
            self._function = declared(config.body, list(config.signature.outputs))
        self._tasks: dict[int, asyncio.Task[None]] = {}  # of the batches that run, by worker
        if config.limits.max_batch_size:
            self.batching = Batching(
                name, config.limits, config.replicas, self._start, self.statistics, telemetry
            )
            self.batching.batcher.up = [True] * config.replicas
        else:
            self.listeners.append(self.statistics.count_as_batch)

    @property
    def unready_reason(self) -> str | None:
        """A function may call any model, and declared steps name theirs."""
        if isinstance(self.config.body, Function):
            needed = [each for each in self._models.values() if not isinstance(each, Pipeline)]
        else:
            needed = [self._models[step.model] for step in self.config.body]
        return self.refusal or next(filter(None, (each.unready_reason for each in needed)), None)

    async def _run(self, inputs: Tensors, inference: Inference) -> Tensors:
        if self.batching is None:
            inference.stage = self._own_stage
            return await self._call(inputs, inference)
        if self.name in inference.inside:
            raise GenerationError(f"{self.name} calls itself, and would wait for its own batch")
        inputs = same_rows(inputs)
        shapes = tuple(tensor.shape[1:] for tensor in inputs.values())
        # A key with a prefix cache of its own shares no batch, as the steps would run under none.
        key = inference.identity.key
        kind = shapes, repr(sorted(inference.parameters.items())), key.cache_salt if key else ""
        try:
            return await self.batching.run(inputs, [0] * row_count(inputs), inference, kind)
        except BaseException:
            for worker, batch in self.batching.batcher.running.items():
                if worker in self._tasks and all(part.ended for part in batch.parts):
                    self._tasks[worker].cancel()
            raise

    async def _call(
        self, inputs: Tensors, inference: Inference, rows: int | None = None
    ) -> Tensors:
        caller = Caller(self._models, inference)
        try:
            outputs = await self._function(inputs, caller)
        except RequestError:
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            # Before Python 3.13, a TaskGroup that fails leaves its task `cancelling` too.
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            raise self._fault(error) from None
        finally:
            caller.close()
        if not isinstance(outputs, Mapping):
            raise GenerationError(f"{self.name} must return a dict, not {type(outputs).__name__}")
        return conform_outputs(self.name, outputs, self.signature.outputs, rows)

    def _fault(self, error: BaseException) -> RequestError:
        while isinstance(error, BaseExceptionGroup):  # from the function's own TaskGroup
            error = error.exceptions[0]
        if isinstance(error, RequestError):
            return error
        kind, frames = type(error).__name__, "".join(format_tb(error.__traceback__))
        log.error("%s raised %s:\n%s", self.name, kind, frames)
        log.debug("Its message, which may quote a request: %s", error)
        return GenerationError(f"{self.name} raised {kind}; the server's log says where")

    def _start(self, worker: int, batch: RowBatch[Ticket[Tensors]]) -> None:
        self._tasks[worker] = task = asyncio.create_task(self._run_batch(worker, batch))
        task.add_done_callback(partial(self._release, worker, batch))

    async def _run_batch(self, worker: int, batch: RowBatch[Ticket[Tensors]]) -> None:
        assert self.batching is not None
        members = [part.job.payload.inference for part in batch.parts]
        inside = max((each.inside for each in members), key=len)
        priority = min(each.priority for each in members)
        shared = Inference(None, members[0].parameters, priority, inside=inside, model=self.name)
        mixed = len({each.identity.key for each in members}) > 1
        joint = Account(KeyConfig(name=f"batch of {self.name}")) if mixed else None
        shared.identity = Identity(joint or members[0].identity.key)
        inputs = join([take(part.job.payload.rows, part.rows) for part in batch.parts])
        try:
            outputs = await self._call(inputs, shared, batch.rows)
        except RequestError as error:
            self.batching.blame(worker, error)
        else:
            if tokens := shared.prompt_tokens:
                for part, member in zip(batch.parts, members, strict=True):
                    share = round(tokens * part.size / batch.rows)
                    member.counts["prompt_tokens"] = member.prompt_tokens + share
            self.batching.finish(worker, outputs, shared.calls)
        finally:
            if joint:
                _split_bill(joint, batch)

    def _release(
        self, worker: int, batch: RowBatch[Ticket[Tensors]], task: asyncio.Task[None]
    ) -> None:
        """Free the worker of a batch that has failed or was cancelled."""
        assert self.batching is not None
        if task.cancelled() or task.exception():  # so it would end the same way on every retry
            cause = None if task.cancelled() else task.exception()
            error = self._fault(cause) if cause else GenerationError(f"{self.name} was cancelled")
            for part in batch.parts:
                self.batching.fail(part.job, error)
        if self.batching.batcher.running.get(worker) is batch:
            self.batching.batcher.retry(worker, monotonic())
            self.batching.plan()


def _split_bill(joint: Account, batch: RowBatch[Ticket[Tensors]]) -> None:
    """The keys in a mixed batch pay for its steps by their rows."""
    for part in batch.parts:
        if part.key:
            totals = joint.prompt_tokens, joint.generated_tokens
            prompt, generated = (round(total * part.size / batch.rows) for total in totals)
            part.key.charge(prompt, generated, monotonic())


def _load(pipeline: str, function: Function) -> PipelineFunction:
    try:
        loaded: PipelineFunction = load_function(function)
    except (Exception, SystemExit) as error:
        log.exception("%s did not load", function.path)
        cause = f"{type(error).__name__}: {error}"
        raise CannotServe(f"pipelines.{pipeline}: {function.path} raised {cause}") from None
    return loaded
