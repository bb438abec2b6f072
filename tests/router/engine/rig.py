"""A real Engine and real gRPC streams, to simulated shards that can be made to misbehave."""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace

from shardline_bench.router.simulated_shard import SimulatedShard, simulated_token
from shardline_router.config import EngineConfig
from shardline_router.engine.engine import Engine
from shardline_router.request import Candidate, Request
from shardline_router.telemetry.instruments import MetricRegistry
from shardline_router.telemetry.journal import Journal, Telemetry
from shardline_router.telemetry.metrics import Series
from tests.router.scheduling.pretend import limits

VOCAB_SIZE = 1000


class FaultyShard(SimulatedShard):
    """`fault(shard, command, reply)` returns the reply to send in place of the right one."""

    def __init__(self, rank, fault):
        super().__init__(VOCAB_SIZE, step_seconds=0, rank=rank)
        self.rank = rank
        self._fault = fault

    def answer(self, command):
        return self._fault(self, command, super().answer(command))


def sound(shard, command, reply):
    return reply


class Supervisor:
    start_seconds = 0.0
    handshake = trusted_certificates = None

    def __init__(self, addresses, fault):
        self.addresses = addresses
        self.fault = fault
        self.servers = []
        self.starts = 0

    async def started(self):
        await self.stop()
        self.starts += 1
        for rank, address in enumerate(self.addresses):
            shard = FaultyShard(rank, lambda *arguments: self.fault(*arguments))
            self.servers.append(await shard.listen(address))

    async def died(self):
        await asyncio.Future()

    def kill(self):
        pass

    def restart(self):
        pass

    async def stop(self):
        while self.servers:
            await self.servers.pop().stop(None)


class TextStreams:
    def stream(self, request, candidate):
        return SimpleNamespace(
            push=lambda token, reason: ("", "", str(token) in request.stop),
            extend=lambda ids: ([""] * len(ids), [""] * len(ids)),
        )


def request(seed=0, prompt=4, new=20, count=1, **fields):
    candidate = Candidate(prompt_ids=(seed,) * prompt, max_new_tokens=new, seed=seed)
    return Request(candidates=(candidate,) * count, **fields)


def expected(seed=0, prompt=4, new=20):
    return [simulated_token(seed, prompt + index, VOCAB_SIZE) for index in range(new)]


@dataclass
class Rig:
    engine: Engine
    registry: MetricRegistry
    supervisor: Supervisor
    supervisors: list[Supervisor] = field(init=False)
    running: asyncio.Task = field(init=False)

    async def generate(self, trace=None, **fields):
        asked = request(**fields)
        with self.engine.reserve(len(asked.candidates), trace) as stream:
            stream.submit(asked)
            return [token.id async for tokens in stream for token in tokens]

    def metrics(self):
        lines = self.registry.render().decode().splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {series: float(value) for series, value in pairs}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


def engine_config(**changes):
    defaults = {
        "prefix_caching": True,
        "speculate": 0,
        "steps_in_flight": None,
        "step_timeout": 60.0,
        "max_restarts": 3,
        "least_total_tokens": 2,
    }
    return EngineConfig(**defaults | changes)


def built(limits, config, *addresses):
    registry = MetricRegistry()
    return Engine(limits, config, addresses, "", Telemetry(Journal(), Series(registry))), registry


@asynccontextmanager
async def running(fault=sound, engine=None, replicas=1, **changes):
    """`fault` and `supervisor` are the first replica's."""

    async def text_streams():
        return TextStreams()

    with tempfile.TemporaryDirectory() as folder:
        addresses = [(f"unix:{folder}/{n}-0", f"unix:{folder}/{n}-1") for n in range(replicas)]
        engine, registry = built(limits(**changes), engine_config(**engine or {}), *addresses)
        rig = Rig(engine, registry, Supervisor(addresses[0], fault))
        rig.supervisors = [rig.supervisor, *(Supervisor(each, sound) for each in addresses[1:])]
        rig.running = asyncio.create_task(engine.run(rig.supervisors, text_streams()))
        try:
            await until(lambda: not engine.unready_reason or rig.running.done())
            yield rig
        finally:
            rig.running.cancel()
            await asyncio.wait([rig.running])
            for supervisor in rig.supervisors:
                await supervisor.stop()
