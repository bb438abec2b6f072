"""Which of several replicas takes a sequence."""

from collections.abc import Callable

from shardline_router.scheduling.replica import Replica
from shardline_router.scheduling.sequence import Sequence

# A cached prefix draws sequences to a replica until it holds this many more than twice the
# emptiest replica's. Then another replica computes the prefix, and the two share its traffic.
AFFINITY_SLACK = 8


def choose(
    replicas: list[Replica], sequence: Sequence, is_open: Callable[[Replica], bool]
) -> Replica:
    """Of some with room: by cached prefix, admitting now, holding the adapter, and then load."""
    if len(replicas) == 1:
        return replicas[0]
    most = 2 * min(len(replica.members) for replica in replicas) + AFFINITY_SLACK

    def merit(replica: Replica) -> tuple[bool, bool, bool, int]:
        load = len(replica.members)
        has_prefix = load < most and _has_prefix(replica, sequence)
        return has_prefix, is_open(replica), load < most and replica.adapters.holds(sequence), -load

    return max(replicas, key=merit)


def _has_prefix(replica: Replica, sequence: Sequence) -> bool:
    """Whether half the prompt is cached or about to be. Less is not worth an uneven load."""
    cache = replica.cache
    column = len(sequence.tokens) // 2 // cache.block_size - 1
    if column < 0 or not cache.serves(sequence):
        return False
    key = cache.key(sequence, column)
    return any(manager.pool.find(key) is not None for manager in cache.managers) or any(
        cache.key(member, column) == key
        for member in replica.members
        if member.allocation.published <= column < len(member.tokens) // cache.block_size
    )
