"""A busy router writes a stream's tokens together, but holds neither its first nor its last."""

import asyncio

import pytest

from shardline_router.engine import readers
from tests.router.engine.rig import expected, request, running


class Clock:
    """Stands in for the event loop."""

    def __init__(self):
        self.now, self.timers = 0.0, []

    def time(self):
        return self.now

    def call_later(self, delay, call):
        self.timers.append((self.now + max(delay, 0), call))

    def run_timer(self):
        self.now, call = self.timers.pop()
        call()


@pytest.mark.parametrize(
    ("streams", "longest", "pause"),
    [(6, 0.05, 0.001), (240, 0.05, 0.04), (900, 0.05, 0.05), (900, 0, 0)],
)
def test_rounds_are_as_far_apart_as_their_writes_need(streams, longest, pause, monkeypatch):
    clock, woken = Clock(), []
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: clock)
    paced = readers.Readers(longest)
    for _ in range(2):
        for _ in range(streams):
            paced.hold(lambda: woken.append(clock.now))
        clock.run_timer()
    assert woken == [0] * streams + [pytest.approx(pause)] * streams


def test_the_first_and_the_last_token_are_never_held(monkeypatch):
    monkeypatch.setattr(readers.Readers, "hold", lambda *_: None)

    async def writes():
        async with running() as rig, asyncio.timeout(60):
            with rig.engine.reserve(1, None) as stream:
                stream.submit(request(new=200))
                return [[token.id for token in tokens] async for tokens in stream]

    first, rest = asyncio.run(writes())
    assert first + rest == expected(new=200)
    assert len(first) < len(rest)


def test_a_reply_that_is_not_streamed_takes_no_turn_from_those_that_are(monkeypatch):
    monkeypatch.setattr(readers.Readers, "hold", lambda *_: pytest.fail("it was held"))

    async def whole():
        async with running() as rig, asyncio.timeout(60):
            with rig.engine.reserve(1, None) as stream:
                stream.is_streamed = False
                stream.submit(request())
                return [token.id async for tokens in stream for token in tokens]

    assert asyncio.run(whole()) == expected()
