"""Which of several groups takes a sequence."""

from collections.abc import Callable

from shardline_router.scheduling.group import Group
from shardline_router.scheduling.sequence import Sequence

# A cached prefix draws sequences to a group until it holds this many more than twice the
# emptiest group's. Then another group computes the prefix, and the two share its traffic.
AFFINITY_SLACK = 8


def choose(groups: list[Group], sequence: Sequence, is_open: Callable[[Group], bool]) -> Group:
    """By cached prefix, then by whether it admits now, then by load. Each group has room."""
    if len(groups) == 1:
        return groups[0]
    most = 2 * min(len(group.members) for group in groups) + AFFINITY_SLACK

    def merit(group: Group) -> tuple[bool, bool, int]:
        load = len(group.members)
        return load < most and _has_prefix(group, sequence), is_open(group), -load

    return max(groups, key=merit)


def _has_prefix(group: Group, sequence: Sequence) -> bool:
    """Whether half the prompt is cached or about to be. Less is not worth an uneven load."""
    cache = group.cache
    index = len(sequence.tokens) // 2 // cache.block_size - 1
    if index < 0 or not cache.serves(sequence):
        return False
    key = cache.key(sequence, index)
    return cache.pool.find(key) is not None or any(
        cache.key(member, index) == key
        for member in group.members
        if member.published <= index < len(member.tokens) // cache.block_size
    )
