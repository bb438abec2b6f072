"""What a pipeline's function is given, and declared steps as one such function."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from shardline_router.config import Step
from shardline_router.errors import GenerationError
from shardline_router.inference.model import Model
from shardline_router.inference.request import Inference
from shardline_router.inference.tensors import Tensors
from shardline_router.telemetry.request_trace import Identity

DEEPEST = 16  # pipelines inside pipelines


class Caller:
    """`await call("embed", {"text": texts})`. Keyword arguments are the model's parameters."""

    def __init__(self, models: Mapping[str, Model], parent: Inference) -> None:
        self.parameters = parent.parameters  # of the request to the pipeline
        self._models = models
        self._parent = parent
        self._calling: set[asyncio.Task[Any] | None] = set()
        self._closed = False

    async def __call__(
        self, model: str, inputs: Mapping[str, object], /, **parameters: object
    ) -> Tensors:
        parent = self._parent
        if self._closed:
            raise asyncio.CancelledError
        if model not in self._models:
            served = ", ".join(self._models)
            raise GenerationError(f"{parent.model} called `{model}`, but the models are {served}")
        if len(parent.inside) == DEEPEST:
            raise GenerationError(f"{parent.model} is called from inside {DEEPEST} pipelines")
        inside, identity = (*parent.inside, parent.model), Identity(parent.identity.key, True)
        step = Inference(None, parameters, parent.priority, parent.queue_timeout, inside, identity)
        parent.calls.append(step)
        task = asyncio.current_task()
        self._calling.add(task)
        try:
            return await self._models[model].infer(inputs, step)
        finally:
            self._calling.discard(task)

    def close(self) -> None:
        """No step outlives its pipeline, even in a task that the function did not wait for."""
        self._closed = True
        for task in filter(None, self._calling):
            task.cancel()


PipelineFunction = Callable[[Tensors, Caller], Awaitable[Mapping[str, object]]]


def declared(steps: Sequence[Step], outputs: Sequence[str]) -> PipelineFunction:
    """Each step starts as soon as its inputs exist, so branches overlap."""

    async def function(inputs: Tensors, call: Caller) -> Tensors:
        tensors, waiting = dict(inputs), list(steps)

        async def advance() -> None:
            ready = [s for s in waiting if all(name in tensors for name in s.input_map.values())]
            for step in ready:
                waiting.remove(step)
            if len(ready) == 1:  # a chain needs no task, and so no turn of the event loop
                await run(ready[0])
            elif ready:
                await asyncio.gather(*map(run, ready))

        async def run(step: Step) -> None:
            given = {theirs: tensors[ours] for theirs, ours in step.input_map.items()}
            results = await call(step.model, given, **{**call.parameters, **step.parameters})
            for theirs, ours in step.output_map.items():
                tensors[ours] = results[theirs]
            if waiting:
                await advance()

        await advance()
        return {name: tensors[name] for name in outputs}

    return function
