import asyncio
import logging
import time

import pytest

from shardline_router.telemetry.request_log import MOST_HELD, RequestLog
from shardline_router.telemetry.request_trace import Progress, Report, RequestTrace
from tests.router.engine.rig import until


@pytest.fixture
def written(caplog):
    caplog.set_level(logging.INFO, "shardline_router")
    return lambda: [record.fields["id"] for record in caplog.records]


def add(log, count):
    traces = [RequestTrace() for _ in range(count)]
    for trace in traces:
        log.add(trace, Report("model", "success", Progress({"decode": 1.0}, "decode", {})), None)
    return [trace.id for trace in traces]


def test_a_burst_is_written_whole_and_in_order_with_few_lines_held(written, caplog):
    async def scenario():
        log = RequestLog()
        ids = add(log, 1)
        assert written() == ids
        for _ in range(2 * MOST_HELD + 3):
            ids += add(log, 1)
            assert len(ids) - len(written()) < MOST_HELD
        ended = time.time()
        await until(lambda: written() == ids)
        assert caplog.records[-1].happened <= ended < caplog.records[-1].created

    asyncio.run(scenario())


def test_nothing_is_held_once_the_router_stops(written):
    async def scenario():
        log = RequestLog()
        ids = add(log, 3)
        log.close()
        assert written() == ids
        ids += add(log, 2)
        assert written() == ids

    asyncio.run(scenario())
