"""Whom a full model refuses.

A lone key may fill a limit, and no accepted request is ever thrown out. So a key that then asks for
its share is put on standby: it waits beyond the limit. The keys that are over their shares are
refused until the count is back under it.
"""

from collections.abc import Mapping

from shardline_router.scheduling.accounts import Key, weight_of


def may_stand_by(held: Mapping[Key, int], key: Key, count: int, capacity: int) -> bool:
    """Whether `key` may have `count` more, though with what the keys hold that passes `capacity`.

    A share is the capacity divided by weight among the keys that hold or ask for any.
    """
    others = {each: number for each, number in held.items() if number and each is not key}
    unit = capacity / sum(map(weight_of, (key, *others)))
    own = held.get(key, 0)
    if own + count <= unit * weight_of(key):
        return True
    # A request that is larger than its share must not starve. One at a time may pass the limit.
    if own or sum(others.values()) > capacity:
        return False
    return any(number > unit * weight_of(each) for each, number in others.items())
