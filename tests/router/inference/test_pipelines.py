"""Pipelines and their batcher on a real event loop, over Python steps."""

import asyncio
from time import monotonic

import numpy as np
import pytest

from shardline_router.config import Function, PipelineConfig, RowLimits, Step
from shardline_router.engine.lifecycle import drain
from shardline_router.errors import (
    GenerationError,
    InvalidRequest,
    Overloaded,
    QueueTimeout,
    Unavailable,
)
from shardline_router.inference import pipeline
from shardline_router.inference.request import Inference
from shardline_router.signature import Signature, TensorSpec
from shardline_router.telemetry.instruments import MetricRegistry
from shardline_router.telemetry.journal import Journal, Telemetry
from shardline_router.telemetry.metrics import Series
from shardline_router.telemetry.request_trace import RequestTrace
from tests.router.engine.rig import until

NUMBERS = Signature({"x": TensorSpec("INT64")}, {"y": TensorSpec("INT64")})
LIMITS = {
    "max_concurrent_requests": 100,
    "max_queued_requests": None,
    "max_batch_size": None,
    "queue_timeout": None,
}


class Models(dict):
    def add(self, name, body, **limits):
        self.function = body
        config = PipelineConfig(
            body=body if isinstance(body, tuple) else Function(None, name),
            signature=NUMBERS,
            limits=RowLimits(**LIMITS | limits),
        )
        telemetry = Telemetry(Journal(), Series(MetricRegistry()))
        self[name] = pipeline.Pipeline(name, config, self, telemetry)

    async def ask(self, name, rows, **options):
        outputs = await self[name].infer({"x": rows}, Inference(RequestTrace(), **options))
        return outputs["y"].tolist()

    def start(self, name, rows, **options):
        return asyncio.create_task(self.ask(name, rows, **options))


class Doubler:
    """Refuses negative rows, and waits for its gate."""

    def __init__(self, is_open=True):
        self.batches, self.cancelled = [], 0
        self.gate = asyncio.Event()
        if is_open:
            self.gate.set()

    async def __call__(self, inputs, call):
        self.batches.append(inputs["x"].tolist())
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        if inputs["x"].min() < 0:
            raise ValueError("a secret")
        return {"y": 2 * inputs["x"]}


@pytest.fixture
def models(monkeypatch):
    models = Models()
    monkeypatch.setattr(pipeline, "_load", lambda name, function: models.function)
    return models


def on_a_loop(test):
    def run(models):
        asyncio.run(test(models))

    return run


def step(model, source="x", target="y"):
    return Step(model=model, input_map={"x": source}, output_map={"y": target}, parameters={})


@on_a_loop
async def test_a_step_gets_whole_batches_and_each_caller_its_own_rows(models):
    models.add("double", double := Doubler(), max_batch_size=4)
    asked = [[1], [2, 3], list(range(10, 19)), [4]]
    answers = await asyncio.gather(*(models.ask("double", rows) for rows in asked))
    assert answers == [[2 * row for row in rows] for rows in asked]
    assert double.batches == [[1, 2, 3], [10, 11, 12, 13], [4], [14, 15, 16, 17], [18]]


@on_a_loop
async def test_concurrent_calls_of_one_function_batch_together(models):
    async def fan_out(inputs, call):
        replies = await asyncio.gather(*(call("double", {"x": x}) for x in inputs["x"]))
        return {"y": np.concatenate([reply["y"] for reply in replies])}

    models.add("double", double := Doubler(), max_batch_size=8)
    models.add("fan", fan_out)
    assert await models.ask("fan", [1, 2, 3]) == [2, 4, 6]
    assert double.batches == [[1, 2, 3]]


@on_a_loop
async def test_a_client_and_a_pipeline_share_a_batch(models):
    models.add("double", double := Doubler(), max_batch_size=8)
    models.add("wrapped", (step("double"),))
    assert await asyncio.gather(models.ask("double", [1]), models.ask("wrapped", [2])) == [[2], [4]]
    assert double.batches == [[1, 2]]


@on_a_loop
async def test_a_bad_row_fails_only_its_own_request(models):
    models.add("double", Doubler(), max_batch_size=8)
    asking = (models.ask("double", [row]) for row in (1, -1, 3))
    good, bad, also_good = await asyncio.gather(*asking, return_exceptions=True)
    assert (good, also_good) == ([2], [6])
    assert isinstance(bad, GenerationError)
    assert bad.message == "double raised ValueError; the server's log says where"


@on_a_loop
async def test_cancelling_reaches_running_waiting_and_unawaited_steps(models):
    async def careless(inputs, call):
        tasks.append(asyncio.create_task(call("plain", inputs)))
        await asyncio.gather(call("batched", {"x": 1}), call("batched", {"x": 2}))

    tasks = []
    models.add("plain", plain := Doubler(is_open=False))
    models.add("batched", batched := Doubler(is_open=False), max_batch_size=1)
    models.add("careless", careless)
    request = models.start("careless", [1])
    await until(lambda: plain.batches and batched.batches)
    request.cancel()
    await until(lambda: plain.cancelled and batched.cancelled)
    batched.gate.set()
    assert await models.ask("batched", [5]) == [10]
    assert batched.batches == [[1], [5]]


@on_a_loop
async def test_a_batch_goes_on_for_those_who_stay(models):
    models.add("double", double := Doubler(is_open=False), max_batch_size=8)
    leaving, staying = models.start("double", [1]), models.start("double", [2])
    await until(lambda: double.batches)
    leaving.cancel()
    await asyncio.wait([leaving])
    double.gate.set()
    assert await staying == [4]
    assert double.batches == [[1, 2]]


@on_a_loop
async def test_the_queue_has_its_limit_its_timeout_and_its_priorities(models):
    double = Doubler(is_open=False)
    models.add("double", double, max_batch_size=1, max_queued_requests=2)
    models.add("wrapped", (step("double"),))
    running = models.start("double", [1], queue_timeout=0.01)
    await until(lambda: double.batches)
    with pytest.raises(QueueTimeout):
        await models.ask("wrapped", [0], queue_timeout=0.02)
    waiting = [models.start("wrapped", [2]), models.start("wrapped", [3], priority=-1)]
    await asyncio.sleep(0)
    with pytest.raises(Overloaded, match="--max-queued-requests is 2"):
        await models.ask("wrapped", [4])
    double.gate.set()
    await asyncio.gather(running, *waiting)
    assert double.batches == [[1], [3], [2]]


@on_a_loop
async def test_draining_refuses_clients_but_lets_a_pipeline_finish(models):
    models.add("first", first := Doubler(is_open=False))
    models.add("second", Doubler(), max_batch_size=2)
    models.add("both", (step("second", "between"), step("first", target="between")))
    request = models.start("both", [1])
    await until(lambda: first.batches)
    draining = asyncio.create_task(drain(models.values()))
    await asyncio.sleep(0)
    with pytest.raises(Unavailable):
        await models.ask("second", [1])
    first.gate.set()
    await draining
    assert request.result() == [4]


@on_a_loop
async def test_branches_overlap_and_only_the_slower_one_is_counted(models):
    models.add("slow", slow := Doubler(is_open=False))
    models.add("quick", quick := Doubler())
    models.add("fork", (step("slow"), step("quick", target="a"), step("quick", "a", "b")))
    request = models.start("fork", [1])
    await until(lambda: len(quick.batches) == 2)
    slow.gate.set()
    assert await request == [2]
    steps = models["fork"].statistics.steps
    assert set(steps) == {"", "slow"}
    assert steps["slow"].seconds == pytest.approx(models["slow"].statistics.successes.seconds)
    assert steps[""].seconds["overhead"] == sum(steps[""].seconds.values()) > 0


@on_a_loop
async def test_the_stages_of_parallel_and_batched_steps_add_up_to_the_clock(models):
    models.add("plain", plain := Doubler(is_open=False))
    models.add("batched", batched := Doubler(is_open=False), max_batch_size=2)
    models.add("fork", (step("batched"), step("plain", target="a")))
    before, trace, after = monotonic(), RequestTrace(), monotonic()
    request = asyncio.create_task(models["fork"].infer({"x": 1}, Inference(trace)))
    for function in (plain, batched):
        await asyncio.sleep(0.05)
        still_open = monotonic()
        function.gate.set()
    await request
    assert still_open - after <= sum(trace.report.progress.stages.values()) <= monotonic() - before


@on_a_loop
async def test_a_call_that_was_not_waited_for_is_not_on_the_critical_path(models):
    async def race(inputs, call):
        calls = [asyncio.create_task(call(name, inputs)) for name in ("slow", "quick")]
        (first,), _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        return first.result()

    models.add("slow", Doubler(is_open=False))
    models.add("quick", Doubler())
    models.add("race", race)
    assert await models.start("race", [1]) == [2]
    assert set(models["race"].statistics.steps) == {"", "quick"}


@on_a_loop
async def test_a_split_request_is_recorded_if_it_leaves_between_its_batches(models):
    models.add("double", Doubler())
    models.add("outer", (step("double"),), max_batch_size=2, max_queue_delay=600)
    request = models.start("outer", [1, 2, 3])
    await until(lambda: models["outer"].statistics.batches)
    request.cancel()
    with pytest.raises(asyncio.CancelledError):
        await request
    await until(lambda: models["outer"].statistics.failures.count == 1)


async def in_a_task_group(inputs, call):
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(call("double", {"x": "text"}))


async def cancels_itself(inputs, call):
    asyncio.current_task().cancel()
    await asyncio.sleep(1)


async def raises_a_base_exception(inputs, call):
    raise BaseException


async def calls_itself(inputs, call):
    return await call("odd", inputs)


@pytest.mark.parametrize(
    ("function", "rows", "error", "message"),
    [
        (in_a_task_group, None, InvalidRequest, "whole numbers"),
        (in_a_task_group, 4, InvalidRequest, "whole numbers"),
        (cancels_itself, 4, GenerationError, "odd was cancelled"),
        (raises_a_base_exception, 4, GenerationError, "odd raised BaseException"),
        (calls_itself, 4, GenerationError, "would wait for its own batch"),
    ],
)
def test_however_a_function_fails_its_request_ends(models, function, rows, error, message):
    models.add("double", Doubler())
    models.add("odd", function, max_batch_size=rows)
    with pytest.raises(error, match=message):
        asyncio.run(asyncio.wait_for(models.ask("odd", [1]), 10))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1], "must return a dict"),
        ({}, r"`y` \(INT64 \[n\]\) is missing"),
        ({"y": [1.5, 2]}, "whole numbers that fit INT64"),
        ({"y": [1]}, "1 rows of `y` for a batch of 2"),
    ],
)
def test_a_wrong_result_is_the_function_s_fault(models, result, message):
    async def wrong(inputs, call):
        return result

    models.add("wrong", wrong, max_batch_size=2)
    with pytest.raises(GenerationError, match=message):
        asyncio.run(models.ask("wrong", [1, 2]))


@on_a_loop
async def test_a_function_can_refuse_and_cannot_recurse_for_ever(models):
    async def picky(inputs, call):
        if inputs["x"][0]:
            raise InvalidRequest("not that")
        return await call("picky", inputs)

    models.add("picky", picky)
    with pytest.raises(InvalidRequest, match="not that"):
        await models.ask("picky", [1])
    with pytest.raises(GenerationError, match="inside 16 pipelines"):
        await models.ask("picky", [0])
