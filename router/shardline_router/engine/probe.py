"""The request that restarted shards must serve before they are given a client's."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from shardline_proto import shard_pb2 as pb
from shardline_router.config import Limits
from shardline_router.request import Candidate, Request
from shardline_router.scheduling import steps
from shardline_router.scheduling.replica import Capacity
from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.sequence import Sequence
from shardline_router.transport import messages
from shardline_router.transport.link import ShardsLost
from shardline_router.transport.shard_loop import PROBE_TOKENS


async def probe(
    limits: Limits, capacity: Capacity, run: Callable[[pb.Command], Awaitable[pb.StepResult]]
) -> None:
    """A prefill and a decode. A scheduler of its own plans them, so no gauge or cache shows it."""
    length = min(PROBE_TOKENS, limits.max_input_tokens)
    new = min(2, limits.max_total_tokens - length)
    candidate = Candidate(prompt_ids=(0,) * length, max_new_tokens=new, seed=0)
    scheduler = Scheduler(replace(limits, max_queue_delay=0.0))
    (replica,) = scheduler.replicas
    replica.open(capacity)
    scheduler.submit([Sequence(Request(candidates=(candidate,)), candidate, 0.0)], 0.0)
    while plan := scheduler.plan(replica, 0.0):
        result = await run(messages.step_command(plan, epoch=0))
        for detail in result.details:
            if detail.error:
                raise ShardsLost(f"the new shards failed a trivial request: {detail.error}")
        steps.record(replica, list(result.token_counts), list(result.token_ids), 0.0)
