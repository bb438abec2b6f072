import asyncio
import threading
import time

from shardline_router.workers import LARGE_BYTES, Workers, caller, stop_if_abandoned


def test_callers_take_turns_and_small_work_passes_large():
    async def scenario():
        workers, gate, done = Workers(1), threading.Event(), []

        async def job(key, name, size):
            caller.set(key)
            await workers.off_loop(lambda: gate.wait() and done.append(name), size=size)

        jobs = [("a", "a1", 0), ("a", "a-large", 100_000), ("a", "a2", 0), ("b", "b1", 0)]
        tasks = [asyncio.create_task(job(*each)) for each in jobs]
        await asyncio.sleep(0)
        gate.set()
        await asyncio.gather(*tasks)
        return done

    assert asyncio.run(scenario()) == ["a1", "b1", "a2", "a-large"]


def test_large_bodies_hold_up_no_grammar_and_abandoned_work_stops():
    async def scenario():
        workers, started, runs = Workers(1), threading.Event(), []

        def endless():
            runs.append(started.set())
            while True:
                stop_if_abandoned()
                time.sleep(0.001)

        large = [
            asyncio.create_task(workers.off_loop(endless, size=LARGE_BYTES + 1)) for _ in range(3)
        ]
        await asyncio.to_thread(started.wait)
        assert await workers.off_loop(lambda: "grammar", heavy=True) == "grammar"
        for task in large:
            task.cancel()
        assert await workers.off_loop(lambda: "next", size=LARGE_BYTES + 1) == "next"
        return len(runs)

    assert asyncio.run(scenario()) == 1
