"""A busy router writes a stream's tokens together, but holds neither its first nor its last."""

import asyncio
from operator import itemgetter

import pytest

from shardline_proto.sampling import Sampling
from shardline_router.engine import pacing
from shardline_router.errors import Unavailable
from tests.router.engine.rig import expected, request, running, until


class Clock:
    """Stands in for the event loop."""

    def __init__(self):
        self.now, self.timers = 0.0, []

    def time(self):
        return self.now

    def call_later(self, delay, call):
        self.timers.append((self.now + max(delay, 0), call))

    def call_soon(self, call):
        self.call_later(0, call)

    def run_for(self, seconds):
        end = self.now + seconds
        while due := [timer for timer in self.timers if timer[0] < end]:
            self.timers.remove(timer := min(due, key=itemgetter(0)))
            self.now, call = timer
            call()
        self.now = end


@pytest.mark.parametrize(
    ("streams", "longest", "gap"),
    [(20, 0.05, 0.01), (100, 0.05, 0.025), (900, 0.05, 0.05), (900, 0, 0.01)],
)
def test_rounds_draw_apart_until_writes_take_two_fifths(streams, longest, gap, monkeypatch):
    """Steps take 10 ms, and a write 0.1 ms."""
    clock, writes = Clock(), []
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: clock)
    monkeypatch.setattr(pacing, "thread_time", lambda: len(writes) / 10_000)
    rounds = pacing.Rounds(pacing.Turns(), lambda _: writes.append(clock.now), longest)

    def mean_gap(streams):
        for _ in range(2):  # the first second lets it settle
            before = len(writes)
            for _ in range(100):
                rounds.include(dict.fromkeys(range(streams)))
                clock.run_for(0.01)
        return streams / (len(writes) - before)

    assert mean_gap(streams) == pytest.approx(gap, rel=0.06)
    assert mean_gap(1) == pytest.approx(0.01)


@pytest.fixture
def no_rounds(monkeypatch):
    monkeypatch.setattr(pacing.Rounds, "include", lambda *_: None)


def test_the_first_and_the_last_token_are_never_held(no_rounds):
    def number_logprobs(shard, command, reply):
        if reply and command.HasField("step"):
            reply.result.logprobs[:] = [-token for token in reply.result.token_ids]
        return reply

    async def writes():
        async with running(number_logprobs) as rig, asyncio.timeout(60):
            with rig.engine.reserve(1, None) as stream:
                stream.submit(request(new=200, sampling=Sampling(logprobs="raw")))
                return [[(token.id, token.logprob) for token in tokens] async for tokens in stream]

    first, rest = asyncio.run(writes())
    assert first + rest == [(token, -token) for token in expected(new=200)]
    assert len(first) < len(rest)


def test_held_tokens_come_before_an_error(no_rounds):
    def stall(shard, command, reply):
        return None if command.HasField("step") and command.step.starts[0] >= 10 else reply

    async def read():
        async with running(stall) as rig, asyncio.timeout(60):
            with pytest.raises(Unavailable), rig.engine.reserve(1, None) as stream:
                stream.submit(request())
                await until(lambda: rig.metrics()["shardline_generated_tokens_total"] == 7)
                rig.engine.dispatcher.abort("it is told to")
                async for tokens in stream:
                    ids.extend(token.id for token in tokens)

    ids = []
    asyncio.run(read())
    assert ids == expected(new=7)


def test_a_reply_that_is_not_streamed_is_counted_as_it_grows_and_read_twice():
    async def whole():
        async with running(engine={"max_stream_delay_ms": 0}) as rig, asyncio.timeout(60):
            with rig.engine.reserve(1, None) as stream:
                stream.is_streamed = False
                stream.submit(request(new=200))
                reads = asyncio.create_task(read(stream))
                while not reads.done():
                    counts.add(stream.generated[0])
                    await asyncio.sleep(0)
                return reads.result()

    async def read(stream):
        return [[token.id for token in tokens] async for tokens in stream]

    counts = set()
    first, rest = asyncio.run(whole())
    assert first + rest == expected(new=200)
    assert len(counts) > 10
