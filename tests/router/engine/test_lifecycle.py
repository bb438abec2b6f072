"""What holds for any model: an engine and a batched function go through the same cases."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from shardline_router.engine.lifecycle import drain
from shardline_router.errors import Overloaded, QueueTimeout, Unavailable
from shardline_router.inference import pipeline
from shardline_router.inference.request import Inference
from shardline_router.telemetry.request_trace import Identity, RequestTrace
from tests.router.engine.rig import running, until
from tests.router.inference.test_pipelines import Doubler, Models


@asynccontextmanager
async def stuck_engine(**limits):
    def never_ends(shard, command, reply):
        return None if command.HasField("step") else reply

    async with running(never_ends, max_batch_size=1, **limits) as rig:
        yield SimpleNamespace(
            lifecycle=rig.engine.dispatcher,
            ask=rig.generate,
            is_busy=lambda: rig.engine.scheduler.placed,
        )


@asynccontextmanager
async def stuck_function(**limits):
    models, function = Models(), Doubler(is_open=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "_load", lambda *_: function)
        models.add("stuck", function, max_batch_size=1, **limits)
    yield SimpleNamespace(
        lifecycle=models["stuck"],
        ask=lambda trace: models["stuck"].infer({"x": 1}, Inference(trace)),
        is_busy=lambda: function.batches,
    )


pytestmark = pytest.mark.parametrize("stuck", [stuck_engine, stuck_function])


def test_each_way_to_end_is_recorded_once(stuck):
    async def scenario():
        async with stuck(max_concurrent_requests=2, queue_timeout=0.05) as model:
            outcomes, traces = [], [RequestTrace() for _ in range(3)]
            model.lifecycle.listeners.append(lambda outcome, progress: outcomes.append(outcome))
            first = asyncio.create_task(model.ask(traces[0]))
            await until(model.is_busy)
            waits, refused = await asyncio.gather(
                *map(model.ask, traces[1:]), return_exceptions=True
            )
            assert (type(waits), type(refused)) == (QueueTimeout, Overloaded)
            first.cancel()
            await until(lambda: len(outcomes) == 3)
            assert outcomes == ["overloaded", "timeout", "dropped"]
            assert [trace.report.reason for trace in traces] == [
                None,
                "the request waited for 0.05 s (--queue-timeout)",
                "Model is overloaded: --max-concurrent-requests is 2",
            ]

    asyncio.run(scenario())


def test_draining_admits_only_steps_and_closing_ends_them_all(stuck):
    def step():
        return RequestTrace(identity=Identity(is_step=True))

    async def scenario():
        async with stuck() as model:
            admitted = [asyncio.create_task(model.ask(RequestTrace()))]
            await until(model.is_busy)
            draining = asyncio.create_task(drain([model.lifecycle]))
            await asyncio.sleep(0)
            with pytest.raises(Unavailable, match="draining"):
                await model.ask(RequestTrace())
            admitted.append(asyncio.create_task(model.ask(step())))
            await asyncio.sleep(0)
            assert not any(task.done() for task in (*admitted, draining))
            model.lifecycle.close("it is over")
            for request in (*admitted, model.ask(step())):
                with pytest.raises(Unavailable, match="it is over"):
                    await request
            await draining

    asyncio.run(asyncio.wait_for(scenario(), 60))
