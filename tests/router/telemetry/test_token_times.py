"""Gaps are counted a step at a time. The oracle keeps every token's moment instead."""

import asyncio
from collections import defaultdict
from itertools import count, pairwise

import pytest

from shardline_router.engine import dispatcher
from shardline_router.engine.output import Output
from shardline_router.scheduling.drafts import Drafter
from tests.router.engine.rig import expected, running


def accept_drafts(shard, command, reply):
    if reply and command.HasField("step"):
        step, result = command.step, reply.result
        rows = zip(step.slots, step.starts, step.lengths, step.sample_counts, strict=True)
        result.token_counts[:] = step.sample_counts
        result.token_ids[:] = [
            token
            for slot, start, length, samples in rows
            for token in expected(shard.seeds[slot], start + length - samples + 1, samples)
        ]
        result.logprobs[:] = [-1.0] * len(result.token_ids)
    return reply


@pytest.mark.parametrize("speculate", [0, 3])
def test_gaps_are_right_through_preemption_drafts_and_stop_strings(monkeypatch, speculate):
    ticks, clock, moments = count(1), [0], defaultdict(list)
    deliver = dispatcher.Dispatcher.deliver

    def deliver_a_second_later(*arguments):
        clock[0] = next(ticks)
        with monkeypatch.context() as patch:
            patch.setattr(dispatcher, "monotonic", lambda: clock[0])
            deliver(*arguments)

    def noting(take):
        def take_token(output, *arguments):
            moments[output].append(clock[0])
            return take(output, *arguments)

        return take_token

    def guess_right(drafter, tokens, limit):
        return expected(tokens[0], prompt=len(tokens), new=limit)

    monkeypatch.setattr(dispatcher.Dispatcher, "deliver", deliver_a_second_later)
    for name in ("hold", "add_next"):
        monkeypatch.setattr(Output, name, noting(getattr(Output, name)))
    monkeypatch.setattr(Drafter, "propose", guess_right)

    async def scenario():
        engine = {"speculate": speculate, "steps_in_flight": 1}
        limits = {"max_total_tokens": 128, "max_batch_total_tokens": 128}
        async with running(accept_drafts, engine, **limits) as rig:
            stopped = rig.generate(seed=3, stop=(str(expected(3)[6]),))
            await asyncio.gather(stopped, *(rig.generate(seed=seed, new=100) for seed in (1, 2)))
            return rig.metrics()

    metrics = asyncio.run(scenario())
    gaps = [later - earlier for each in moments.values() for earlier, later in pairwise(each)]
    assert max(gaps) > 1 and (0 in gaps) == bool(speculate)
    assert metrics["shardline_generated_tokens_total"] == 207
    assert metrics["shardline_between_tokens_seconds_count"] == len(gaps) == 204
    assert metrics["shardline_between_tokens_seconds_sum"] == sum(gaps)
    assert metrics['shardline_between_tokens_seconds_bucket{le="0.1"}'] == gaps.count(0)
