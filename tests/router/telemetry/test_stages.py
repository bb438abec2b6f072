"""Each reason to wait is forced on a real engine, and must be named."""

import asyncio
import logging
from contextlib import suppress
from time import monotonic

import pytest

from shardline_proto import shard_pb2 as pb
from shardline_router.errors import RequestError
from shardline_router.telemetry.request_trace import RequestTrace
from shardline_router.telemetry.status import sentence
from tests.router.engine.rig import request, running, until

DELAY = 0.2
ROUNDING = 1e-5  # seconds; the log gives each stage to the microsecond
MODEL = '{model_name=""}'


async def trace(rig, before_submit=0, before_reading=0, clocked=None, **fields):
    """The report of one request, however it ends, once its stages are checked against the clock.

    The clock is read on both sides of its arrival and of its end. The stages must add up to
    between the inner and the outer interval, which a busy machine can only move apart.
    """
    before, record, after = monotonic(), RequestTrace(), monotonic()
    asked, still_open = request(**fields), after
    try:
        with suppress(RequestError), rig.engine.reserve(len(asked.candidates), record) as stream:
            try:
                await asyncio.sleep(before_submit)
                stream.submit(asked)
                if before_reading:
                    await until(lambda: not stream.unfinished)
                    await asyncio.sleep(before_reading)
                async for _ in stream:
                    pass
            finally:
                still_open = monotonic()
    finally:
        inner, outer = still_open - after - ROUNDING, monotonic() - before + ROUNDING
        assert inner <= sum(record.report.progress.stages.values()) <= outer
        if clocked is not None:
            clocked[record.report.outcome] = inner, outer
    return record.report


def slow_steps(seconds, starting_at=None):
    """Every step, or only the one whose first row starts at that position."""

    def fault(shard, command, reply):
        if command.HasField("step") and starting_at in (None, command.step.starts[0]):
            shard._free_at += seconds
        return reply

    return fault


def never_ends(shard, command, reply):
    return None if command.HasField("step") else reply


def crash_once_at(position):
    crashed = []

    def fault(shard, command, reply):
        if position in command.step.starts and not crashed:
            crashed.append(True)
            return pb.Reply(failure=pb.Failure(message="boom"))
        return reply

    return fault


def longest(report):
    return max(report.progress.stages, key=report.progress.stages.get)


@pytest.mark.parametrize(
    ("stage", "server", "client"),
    [
        ("validation", {}, {"before_submit": DELAY}),
        ("queue_delay", {"max_queue_delay": DELAY}, {}),
        ("prefill", {"fault": slow_steps(DELAY, starting_at=0)}, {}),
        ("decode", {"fault": slow_steps(DELAY, starting_at=6)}, {}),
        ("delivery", {}, {"before_reading": DELAY}),
    ],
)
def test_a_delay_shows_in_its_stage_alone(stage, server, client):
    async def scenario():
        async with running(engine={"steps_in_flight": 1}, **server) as rig:
            return [(await trace(rig, new=5, **client)).progress.stages for _ in range(3)]

    runs = asyncio.run(scenario())  # a busy machine adds to any stage, but not in every run
    assert min(stages[stage] for stages in runs) >= 0.99 * DELAY
    assert min(sum(stages.values()) - stages[stage] for stages in runs) < DELAY / 4


@pytest.mark.parametrize(
    ("stage", "flag", "limits", "ahead", "prompt"),
    [
        ("queue_batch_size", "--max-batch-size", {"max_batch_size": 1}, 1, 4),
        ("queue_kv_memory", "--max-batch-total-tokens", {"max_batch_total_tokens": 512}, 1, 300),
        ("queue_concat_policy", "--waiting-served-ratio", {"waiting_served_ratio": 1.0}, 4, 4),
        ("prefill_wait", "--max-batch-prefill-tokens", {"max_batch_prefill_tokens": 8}, 1, 160),
    ],
)
def test_a_request_behind_others_is_told_why(stage, flag, limits, ahead, prompt):
    async def scenario():
        async with running(slow_steps(0.01), **limits) as rig:
            scheduler = rig.engine.scheduler
            first = asyncio.create_task(trace(rig, prompt=prompt, new=30, count=ahead))
            await until(lambda: scheduler.placed)
            own = 4 if stage == "prefill_wait" else prompt
            second = asyncio.create_task(trace(rig, seed=1, prompt=own, new=1))
            await until(lambda: flag in sentence(scheduler, None, None))
            waiting = rig.metrics().get(f'shardline_waiting_sequences{{reason="{stage}"}}')
            await first
            return await second, waiting, rig.metrics()

    report, waiting, metrics = asyncio.run(scenario())
    assert longest(report) == stage
    assert waiting == (1 if stage.startswith("queue") else None)
    booked = metrics[f'shardline_request_stage_seconds_sum{{stage="{stage}"}}']
    assert booked >= report.progress.stages[stage]


def test_the_sentence_owns_up_to_a_wait_that_no_limit_causes():
    async def scenario():
        async with running(never_ends, engine={"steps_in_flight": 1}) as rig:
            scheduler = rig.engine.scheduler
            said = [sentence(scheduler, None, None)]
            with rig.engine.reserve(1) as first:
                said.append(sentence(scheduler, None, None))
                first.submit(request())
                await until(lambda: scheduler.placed)
                said.append(sentence(scheduler, None, None))
                with rig.engine.reserve(1, record := RequestTrace()) as second:
                    second.submit(request(seed=1))
                    said.append(sentence(scheduler, None, None))
            return said, record.report

    (idle, validating, alone, behind), report = asyncio.run(scenario())
    assert "idle" in idle
    assert "Nothing waits" in validating
    assert "Nothing waits" in alone
    assert "1 sequence waits for the running step" in behind
    assert report.progress.stages["queue_step"] > 0


def test_a_preempted_request_says_so():
    async def scenario():
        async with running(slow_steps(0.002), max_batch_total_tokens=512) as rig:
            both = asyncio.gather(*(trace(rig, seed=seed, prompt=240, new=80) for seed in (0, 1)))
            await until(lambda: "mid-reply" in sentence(rig.engine.scheduler, None, None))
            return await both

    older, newer = asyncio.run(scenario())
    assert "preempted" not in older.progress.stages
    assert newer.progress.stages["preempted"] > 60 * 0.002  # the steps that the other had left


def test_a_restart_is_named_in_the_batch_and_in_the_queue():
    async def scenario():
        async with running(crash_once_at(6), max_batch_size=1) as rig:
            start = rig.supervisor.started

            async def start_slowly():
                await asyncio.sleep(DELAY)
                await start()

            rig.supervisor.started = start_slowly
            return await asyncio.gather(trace(rig, new=5), trace(rig, seed=1, new=1))

    placed, queued = asyncio.run(scenario())
    assert placed.progress.stages["restart"] >= DELAY
    assert queued.progress.stages["queue_restart"] >= DELAY


def test_requests_that_fail_or_leave_are_timed_and_logged(caplog):
    clocked = {}

    async def scenario():
        limits = {"max_batch_size": 1, "max_queued_requests": 1, "queue_timeout": DELAY}
        async with running(slow_steps(0.01), **limits) as rig:
            leaves = asyncio.create_task(trace(rig, new=400, clocked=clocked))
            times_out = asyncio.create_task(trace(rig, clocked=clocked))
            await until(lambda: rig.metrics()["vllm:num_requests_waiting" + MODEL])
            await trace(rig, clocked=clocked)
            await times_out
            leaves.cancel()
            await asyncio.wait([leaves])
            await until(lambda: caplog.messages.count("Request") == 3)
            return rig.metrics()

    with caplog.at_level(logging.INFO, "shardline_router"):
        metrics = asyncio.run(scenario())
    lines = {r.fields["outcome"]: r.fields for r in caplog.records if r.message == "Request"}
    assert list(lines) == ["overloaded", "timeout", "dropped"]
    assert "--max-queued-requests" in lines["overloaded"]["reason"]
    assert lines["timeout"]["stages_ms"]["queue_batch_size"] > 500 * DELAY
    assert lines["dropped"]["generated_tokens"] == metrics["shardline_generated_tokens_total"] > 0
    for outcome, line in lines.items():
        seconds = metrics[f'shardline_request_seconds_sum{{outcome="{outcome}"}}']
        inner, outer = clocked[outcome]
        for total in (seconds, line["total_ms"] / 1000, sum(line["stages_ms"].values()) / 1000):
            assert inner <= total <= outer


def test_every_token_is_counted_as_a_first_or_with_its_gap():
    async def scenario():
        async with running(slow_steps(DELAY, starting_at=6)) as rig:
            return await trace(rig, new=10, count=3), rig.metrics()

    report, metrics = asyncio.run(scenario())
    assert metrics["shardline_generated_tokens_total"] == 30
    assert metrics["shardline_first_token_seconds_count"] == 1
    assert metrics["shardline_first_token_seconds_sum"] == report.progress.first_token
    assert metrics["shardline_between_tokens_seconds_count"] == 27
    assert metrics['shardline_between_tokens_seconds_bucket{le="0.1"}'] <= 24
    decoding = metrics["shardline_between_tokens_seconds_sum"] / 3
    assert decoding == pytest.approx(report.progress.stages["decode"], rel=0.25)


def test_the_gauges_that_a_gateway_routes_by():
    async def scenario():
        async with running(never_ends, max_batch_size=2, max_batch_total_tokens=640) as rig:
            clients = [asyncio.create_task(trace(rig, seed=seed, prompt=150)) for seed in range(5)]
            await until(lambda: rig.engine.scheduler.placed)
            loaded = rig.metrics()
            for client in clients:
                client.cancel()
            await asyncio.wait(clients)
            return loaded, rig.metrics()

    loaded, idle = asyncio.run(scenario())
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    assert [loaded[f"vllm:{name}{MODEL}"] for name in names] == [2, 3, 2 * 10 / 40]
    assert [idle[f"vllm:{name}{MODEL}"] for name in names] == [0, 0, 0]
    assert idle['vllm:cache_config_info{block_size="16",model_name="",num_gpu_blocks="40"}'] == 1
