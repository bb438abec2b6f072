"""What limits a generating model at this moment, in one sentence and a few meters."""

from shardline_router.scheduling.scheduler import Scheduler
from shardline_router.scheduling.timeline import Stage
from shardline_router.telemetry.journal import Meter

_UNREADY = {
    "loading": "The model is loading, so requests are refused until the shards have warmed up.",
    "draining": "The server is shutting down: it finishes its requests and takes no more.",
    "restarting": "The shards are restarting, and requests wait to be replayed on the new ones.",
    "set aside": "Requests are refused until a replica is back. The log says why they failed.",
}
_MORE_MEMORY = "raise --max-batch-total-tokens, or free memory with --quantize or --num-shard"
_QUEUE = {
    Stage.QUEUE_BATCH_SIZE: "the batch is full: raise --max-batch-size to run more at once",
    Stage.QUEUE_KV_MEMORY: f"the cache is full: {_MORE_MEMORY}",
    Stage.QUEUE_STATE_MEMORY: "every recurrent state is in use: raise --max-recurrent-states",
    Stage.QUEUE_CONCAT_POLICY: (
        "newcomers join a running batch in groups: "
        "lower --waiting-served-ratio or --max-waiting-tokens to admit them sooner"
    ),
    Stage.QUEUE_SHARE: (
        "other keys hold every place: raise --max-concurrent-requests, or limit those keys"
    ),
    Stage.QUEUE_ADAPTER: "every adapter slot is in use: raise --max-loras",
    Stage.QUEUE_PAUSED: "the model is paused until /resume, or its weights are being changed",
    Stage.QUEUE_DELAY: "an idle batch waits to fill: lower --max-queue-delay-ms to start sooner",
    Stage.QUEUE_RESTART: "the shards are recovering from a crash, which the log describes",
}


def sentence(scheduler: Scheduler, unready: str | None, refusal: str | None) -> str:
    """`refusal` is the message of a recent 429."""
    if unready:
        return _UNREADY.get(unready, f"The server takes no requests: {unready}.")
    if scheduler.is_frozen or scheduler.version is None:
        return f"Requests wait because {_QUEUE[Stage.QUEUE_PAUSED]}."
    cause = _cause(scheduler)
    if refusal:
        limit = refusal.rpartition(": ")[2]
        return f"Requests are being refused because {limit}" + (f", and {cause}." if cause else ".")
    if cause:
        return f"{cause}."
    if scheduler.concurrent:
        return (
            "Nothing waits, so the model's own speed is the limit: "
            "--num-shard, --quantize or --speculate can raise it."
        )
    return "It is idle: nothing limits it."


def _cause(scheduler: Scheduler) -> str | None:
    stages = [each.timeline.stage for replica in scheduler.replicas for each in replica.members]
    if preempted := stages.count(Stage.PREEMPTED):
        return f"{_waiting(preempted)} in mid-reply because the cache is full: {_MORE_MEMORY}"
    if scheduler.queue.reason in _QUEUE:
        return f"{_waiting(len(scheduler.queue))} because {_QUEUE[scheduler.queue.reason]}"
    if (starved := stages.count(Stage.PREFILL_WAIT)) and Stage.PREFILL in stages:
        return (
            f"{_waiting(starved)} because other prompts fill each step: "
            "--max-batch-prefill-tokens caps that share, and --num-replicas adds more"
        )
    if scheduler.validating > max(scheduler.placed, 1):
        return f"{_waiting(scheduler.validating)} to be tokenised: raise --validation-workers"
    if scheduler.queue:
        return (
            f"{_waiting(len(scheduler.queue))} for the running step to end: "
            "lower --max-batch-prefill-tokens for shorter steps"
        )
    return None


def _waiting(count: int) -> str:
    return "1 sequence waits" if count == 1 else f"{count} sequences wait"


def meters(scheduler: Scheduler) -> list[Meter]:
    limits = scheduler.limits
    replicas = [replica for replica in scheduler.replicas if not replica.is_set_aside]
    batch_flag = "--max-batch-size" if limits.max_batch_size else "--max-concurrent-requests"
    places = min(sum(replica.places for replica in replicas), limits.max_concurrent_requests)
    used = sum(replica.cache.blocks_in_use * replica.capacity.block_size for replica in replicas)
    size = sum(replica.capacity.block_count * replica.capacity.block_size for replica in replicas)
    return [
        Meter("Batch", scheduler.placed, places, batch_flag),
        Meter("Queue", scheduler.queued, limits.max_queued_requests, "--max-queued-requests"),
        Meter("Cache", used, size, "--max-batch-total-tokens"),
        Meter(
            "In all",
            scheduler.concurrent,
            limits.max_concurrent_requests,
            "--max-concurrent-requests",
        ),
    ]
