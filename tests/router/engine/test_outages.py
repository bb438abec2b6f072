"""Replicas that keep failing are set aside, and the rest serve on."""

import asyncio
from array import array
from types import SimpleNamespace

import pytest

from shardline_proto import shard_pb2 as pb
from shardline_router.config import EncoderConfig, RowLimits
from shardline_router.errors import CannotServe, Unavailable
from shardline_router.inference.encoder import Encoder
from shardline_router.inference.request import Inference
from shardline_router.signature import RERANKING
from shardline_router.telemetry.instruments import MetricRegistry
from shardline_router.telemetry.journal import Journal, Telemetry
from shardline_router.telemetry.metrics import Series
from shardline_router.text.rows import Row
from shardline_router.transport import outages
from shardline_router.workers import Workers
from tests.router.engine.rig import Supervisor, expected, running, sound, until
from tests.router.engine.test_engine import asynchronous, small_cache
from tests.router.inference.test_pipelines import LIMITS

ASIDE, UP = 'shardline_replica_set_aside{replica="0"}', 'shardline_replica_up{replica="0"}'


@pytest.fixture(autouse=True)
def short_back_off(monkeypatch):
    monkeypatch.setattr(outages, "FIRST_BACK_OFF", 0.05)


def broken(shard, command, reply):
    """Passes its warm-up, and dies on every request."""
    works = command.HasField("step") or command.HasField("rows")
    return pb.Reply(failure=pb.Failure(message="boom")) if works else reply


@pytest.mark.parametrize("max_batch_size", [1, 8])
@asynchronous
async def test_a_broken_replica_is_set_aside_loses_no_request_and_comes_back(max_batch_size):
    options = {"replicas": 2, "max_batch_size": max_batch_size}
    async with running(broken, {"max_restarts": 2}, **options) as rig:
        whole_cache = rig.metrics()["tgi_batch_max_total_tokens"]
        replies = await asyncio.gather(*(rig.generate(seed=seed) for seed in range(8)))
        assert replies == [expected(seed) for seed in range(8)]
        await until(lambda: rig.supervisor.starts > 4)  # it has failed a second try too
        assert (rig.metrics()[ASIDE], rig.metrics()[UP]) == (1, 0)
        assert rig.metrics()["tgi_batch_max_total_tokens"] == whole_cache / 2
        assert rig.engine.unready_reason is None
        assert rig.engine._status().sentence.startswith("Replica 0 is set aside")

        rig.supervisor.fault = sound
        await until(lambda: rig.metrics()[UP])
        assert rig.metrics()[ASIDE] == 0
        assert rig.metrics()["tgi_batch_max_total_tokens"] == whole_cache


@asynchronous
async def test_suspects_leave_a_replica_that_is_set_aside():
    async with running(replicas=2, engine={"max_restarts": 1}) as rig:
        first, second = rig.engine.scheduler.replicas
        rig.supervisor.fault, second.up = broken, False
        client = asyncio.create_task(rig.generate())
        await until(lambda: first.members)
        first.members[0].crashes = 1  # so that the next crash makes it a suspect
        await until(lambda: first.is_set_aside)
        second.up = True
        rig.engine.dispatcher.wake()
        assert await client == expected()


@pytest.mark.parametrize("replicas", [1, 2])
@asynchronous
async def test_shards_that_die_on_every_request_end_the_server_and_blame_nobody(replicas):
    async with running(replicas=replicas, engine={"max_restarts": 2}) as rig:
        for supervisor in rig.supervisors:
            supervisor.fault = broken
        client = asyncio.create_task(rig.generate())
        with pytest.raises(ExceptionGroup) as caught:
            await rig.running
        assert caught.group_contains(CannotServe, match="boom. No restart is left")
        assert not client.done()
        client.cancel()


@asynchronous
async def test_no_restarts_means_that_the_first_loss_ends_every_replica():
    async with running(broken, {"max_restarts": 0}, replicas=2) as rig:
        clients = [asyncio.create_task(rig.generate()) for _ in range(2)]
        with pytest.raises(ExceptionGroup) as caught:
            await rig.running
        assert caught.group_contains(CannotServe, match="--max-restarts allows 0")
        for client in clients:
            client.cancel()


@asynchronous
async def test_a_restart_with_too_small_a_cache_ends_only_that_replica():
    async with running(replicas=2, engine={"max_restarts": 1}) as rig:
        rig.supervisor.fault = lambda *call: small_cache(*call[:2], broken(*call))
        assert await asyncio.gather(rig.generate(), rig.generate()) == [expected()] * 2
        await until(lambda: rig.metrics()[ASIDE])
        assert await rig.generate() == expected()


@asynchronous
async def test_a_model_that_is_set_aside_refuses_until_it_is_back():
    async with running(broken, {"max_restarts": 1}) as rig, running() as other:
        rig.engine.outages.all_models = rig.engine.outages, other.engine.outages
        for _ in ("the request that was open", "a new one"):
            with pytest.raises(Unavailable, match="is set aside"):
                await rig.generate()
        assert rig.engine.unready_reason == "set aside"
        assert rig.metrics()["shardline_concurrent_sequences"] == 0
        rig.supervisor.fault = sound
        await until(lambda: rig.engine.unready_reason is None)
        assert await rig.generate() == expected()


@asynchronous
async def test_a_broken_replica_of_an_encoder_is_set_aside(tmp_path):
    def scores(shard, command, reply):
        if command.HasField("rows"):
            reply.result.values = array("f", command.rows.lengths).tobytes()
        return reply

    def rows(columns, truncate, longest_last):
        return [Row(*[array("I", map(ord, text))] * 2) for text in columns[1]]

    async def tokenizer():
        return SimpleNamespace(rows=rows)

    addresses = ((f"unix:{tmp_path}/0",), (f"unix:{tmp_path}/1",))
    config = EncoderConfig(
        model=None,
        limits=RowLimits(**LIMITS | {"max_batch_size": 1}),
        signature=RERANKING,
        platform="reranking",
        max_input_tokens=9,
        prompt="",
        lower_case=False,
        sigmoid=False,
        shard_addresses=addresses,
        max_restarts=1,
    )
    registry = MetricRegistry()
    encoder = Encoder("e", config, Workers(1), Telemetry(Journal(), Series(registry)), tokenizer())
    supervisors = [Supervisor(addresses[0], broken), Supervisor(addresses[1], scores)]
    serving = asyncio.create_task(encoder.run(supervisors))
    await encoder.ready.wait()
    reply = await encoder.infer({"query": ["q"], "text": ["a", "bb", "ccc"]}, Inference())
    assert reply["score"].ravel().tolist() == [1, 2, 3]
    await until(lambda: f"{ASIDE} 1.0" in registry.render().decode())
    assert encoder.unready_reason is None
    supervisors[0].fault = scores
    await until(lambda: f"{UP} 1.0" in registry.render().decode())
    serving.cancel()
    await asyncio.wait([serving])
    await asyncio.gather(*(supervisor.stop() for supervisor in supervisors))


def test_the_back_off_doubles_to_five_minutes_until_the_replica_has_stayed_up(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(outages, "FIRST_BACK_OFF", 5.0)
    monkeypatch.setattr(outages, "monotonic", lambda: clock.now)
    model = outages.Outages("m", 2, lambda reason: None)
    assert [model.begin(0) for _ in range(8)] == [5, 10, 20, 40, 80, 160, 300, 300]
    for uptime, wait in ((599, 300), (600, 5), (1, 10)):
        model.end(0)
        clock.now += uptime
        assert model.begin(0) == wait
