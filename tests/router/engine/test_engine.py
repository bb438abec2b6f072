"""Faults that real shards cannot be made to have on demand."""

import asyncio
import threading
from functools import wraps
from types import SimpleNamespace

import pytest

from shardline_proto import shard_pb2 as pb
from shardline_router.engine.lifecycle import drain
from shardline_router.errors import (
    GenerationError,
    InvalidRequest,
    Overloaded,
    QueueTimeout,
    Unavailable,
)
from shardline_router.telemetry.request_trace import PIPELINE_STEP, Identity, RequestTrace
from tests.router.engine.rig import expected, request, running, until

POISON = 13


def asynchronous(test):
    return wraps(test)(lambda **arguments: asyncio.run(test(**arguments)))


both_depths = pytest.mark.parametrize("depth", [1, 2])


def poisoned_rows(shard, step):
    shard.seeds |= {join.slot: join.seed for join in step.joins}
    rows = enumerate(zip(step.slots, step.starts, step.lengths, strict=True))
    return [
        row
        for row, (slot, start, length) in rows
        if shard.seeds[slot] == POISON and start <= 9 < start + length
    ]


async def generate_around_poison(rig):
    seeds = range(10, 16)
    outcomes = await asyncio.gather(*(rig.generate(seed=s) for s in seeds), return_exceptions=True)
    error = outcomes.pop(seeds.index(POISON))
    assert outcomes == [expected(seed) for seed in seeds if seed != POISON]
    assert isinstance(error, GenerationError)
    return error


@both_depths
@asynchronous
async def test_a_request_that_crashes_a_rank_fails_alone(depth):
    def fault(shard, command, reply):
        crashes = poisoned_rows(shard, command.step)
        return pb.Reply(failure=pb.Failure(message="boom")) if crashes else reply

    async with running(fault, {"steps_in_flight": depth, "max_restarts": 2}) as rig:
        for _ in range(2):  # which would pass --max-restarts, if its restarts were counted
            assert "failed: boom" in str(await generate_around_poison(rig))
        assert rig.metrics()['tgi_request_failure{err="generation"}'] == 2


@both_depths
@asynchronous
async def test_a_row_with_an_error_fails_only_its_request(depth):
    def fault(shard, command, reply):
        for row in poisoned_rows(shard, command.step) if shard.rank == 0 else []:
            del reply.result.token_ids[sum(reply.result.token_counts[:row])]
            reply.result.token_counts[row] = 0
            reply.result.details.add(chunk=row, error="the logits are not finite")
        return reply

    async with running(fault, {"steps_in_flight": depth}) as rig:
        assert str(await generate_around_poison(rig)) == "the logits are not finite"
        assert rig.supervisor.starts == 1


@asynchronous
async def test_running_out_of_memory_lowers_the_budget_for_a_while():
    def fault(shard, command, reply):
        too_large = sum(command.step.lengths) > 100
        return pb.Reply(failure=pb.Failure(out_of_memory=True)) if too_large else reply

    async with running(fault, {"max_restarts": 1}) as rig:
        assert await rig.generate(prompt=400) == expected(prompt=400)
        assert rig.metrics()['shardline_replica_prefill_budget_tokens{replica="0"}'] == 100
        assert rig.engine.facts["max_batch_prefill_tokens"] == 100

        rig.supervisor.fault = lambda shard, command, reply: reply  # the memory is back
        for _ in range(3):
            await rig.generate(new=450)
        assert rig.engine.facts["max_batch_prefill_tokens"] == 4096


@pytest.mark.parametrize(
    ("is_lost", "cause"),
    [
        (lambda shard, command: shard.rank == 1, "rank 1 has not answered"),
        (lambda shard, command: command.HasField("step"), "a step has not ended"),
    ],
)
@asynchronous
async def test_with_no_restart_left_a_hang_is_named(is_lost, cause):
    async with running(engine={"step_timeout": 1.0, "max_restarts": 0}) as rig:
        rig.supervisor.fault = lambda *call: None if is_lost(*call[:2]) else call[2]
        client = asyncio.create_task(rig.generate())
        with pytest.raises(ExceptionGroup) as caught:
            await rig.running
        assert cause in str(caught.value.exceptions[0])
        client.cancel()


@asynchronous
async def test_a_restart_that_never_becomes_ready_is_another_crash(monkeypatch):
    def fault(shard, command, reply):
        if command.HasField("step"):
            return pb.Reply(failure=pb.Failure(message="boom"))
        return None if command.HasField("start") else reply

    monkeypatch.setattr("shardline_router.transport.shard_loop.RESTART_SECONDS", 0.5)
    async with running(engine={"max_restarts": 1}) as rig:
        rig.supervisor.fault = fault
        client = asyncio.create_task(rig.generate())
        with pytest.raises(ExceptionGroup) as caught:
            await rig.running
        assert "the new shards are not ready after" in str(caught.value.exceptions[0])
        client.cancel()


@asynchronous
async def test_the_queue_timeout_fires_while_a_step_is_still_running():
    def never_ends(shard, command, reply):
        return None if command.HasField("step") else reply

    async with running(never_ends, max_batch_size=1, queue_timeout=0.05) as rig:
        first = asyncio.create_task(rig.generate())
        await until(lambda: rig.metrics()["tgi_batch_current_size"])
        with pytest.raises(QueueTimeout):
            await rig.generate()
        assert not first.done()  # it has a place, so it cannot time out
        assert rig.metrics()['tgi_request_failure{err="timeout"}'] == 1
        assert rig.metrics()["tgi_queue_size"] == 0
        first.cancel()


@asynchronous
async def test_generation_does_not_wait_for_its_reader():
    async with running() as rig:
        with rig.engine.reserve(1) as stream:
            stream.submit(request())
            await until(lambda: stream.unfinished == 0)
            assert rig.metrics()["shardline_concurrent_sequences"] == 0
            assert [token.id for token in await anext(stream)] == expected()


@both_depths
@asynchronous
async def test_no_token_follows_a_stop_string(depth):
    async with running(engine={"steps_in_flight": depth}) as rig:
        assert await rig.generate(stop=(str(expected()[5]),)) == expected()[:6]
        assert rig.metrics()["tgi_batch_current_max_tokens"] == 0


@both_depths
@asynchronous
async def test_a_slow_or_broken_grammar_holds_up_nobody_else(depth):
    release = threading.Event()

    def next_mask(token_id):
        release.wait(60)
        raise InvalidRequest("no token fits")

    grammar = SimpleNamespace(start=lambda: SimpleNamespace(next_mask=next_mask))
    async with running(engine={"steps_in_flight": depth}) as rig:
        constrained = asyncio.create_task(rig.generate(grammar=grammar))
        assert await rig.generate(seed=1) == expected(seed=1)
        release.set()
        with pytest.raises(InvalidRequest, match="no token fits"):
            await constrained


@asynchronous
async def test_draining_finishes_what_was_accepted_and_refuses_the_rest():
    async with running(max_batch_size=1) as rig:
        accepted = [asyncio.create_task(rig.generate(seed=seed)) for seed in range(3)]
        draining = asyncio.create_task(drain([rig.engine.dispatcher]))
        await asyncio.sleep(0)
        with pytest.raises(Unavailable, match="draining"):
            await rig.generate(RequestTrace(PIPELINE_STEP))  # a label grants nothing
        assert await rig.generate(RequestTrace(identity=Identity(is_step=True))) == expected()
        await draining
        assert [task.result() for task in accepted] == [expected(seed) for seed in range(3)]


def small_cache(shard, command, reply):
    if command.HasField("start"):
        reply.ready.block_count = 10
    return reply


@asynchronous
async def test_a_small_cache_lowers_the_default_limits():
    async with running(small_cache) as rig:
        limits = rig.engine.limits
        assert (limits.max_input_tokens, limits.max_total_tokens) == (159, 160)
        assert 'tgi_request_generated_tokens_bucket{le="160"}' in rig.metrics()


@asynchronous
async def test_a_restart_asks_for_the_same_context_and_the_same_cache():
    starts = []

    def fault(shard, command, reply):
        if command.HasField("start") and shard.rank == 0:
            starts.append(command.start)
        if command.HasField("step") and len(starts) == 1:
            return pb.Reply(failure=pb.Failure(message="boom"))
        return small_cache(shard, command, reply)

    async with running(fault) as rig:
        assert await rig.generate() == expected()
    asked = [
        (each.max_sequence_tokens, each.max_cache_tokens, each.block_counts) for each in starts
    ]
    assert asked == [(500, 0, []), (500, 160, [10])]


@asynchronous
async def test_a_cache_too_small_for_the_given_limits_is_refused():
    async with running(small_cache, {"least_total_tokens": 500}) as rig:
        assert "room for 160 tokens" in str(rig.running.exception().exceptions[0])


@asynchronous
async def test_behind_a_full_batch_only_a_fresh_validation_holds_a_place_in_the_queue():
    async with running(max_batch_size=1, max_queued_requests=1, max_total_tokens=1 << 19) as rig:
        with rig.engine.reserve(1, None) as first:
            first.submit(request(new=1 << 18))
            await anext(first)
            with rig.engine.reserve(1, None) as validating:
                validating.arrived += 60  # however slow this test is
                with pytest.raises(Overloaded, match="queued"), rig.engine.reserve(1, None):
                    pass
                validating.arrived -= 61
                with rig.engine.reserve(1, None) as third:
                    assert third.reserved == 1
