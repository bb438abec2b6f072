"""Past responses, in memory. A key sees only its own."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from threading import Lock
from time import monotonic

from shardline_router.scheduling.accounts import Key

_ENTRY_BYTES = 1024  # Python's own objects: for a response,
_ITEM_BYTES = 256  # and for each of its items


@dataclass(frozen=True)
class StoredResponse:
    """All in JSON. It holds its whole conversation, so it outlives the responses before it."""

    response: bytes
    inputs: Mapping[str, bytes]  # by id, in order
    outputs: Mapping[str, bytes]

    @cached_property
    def size(self) -> int:
        items = [*self.inputs.items(), *self.outputs.items()]
        of_items = sum(_ITEM_BYTES + len(id) + len(item) for id, item in items)
        return _ENTRY_BYTES + len(self.response) + of_items


@dataclass
class _Owned:
    """One key's responses, oldest first, each with the time when it expires."""

    responses: OrderedDict[str, tuple[float, StoredResponse]] = field(default_factory=OrderedDict)
    outputs: dict[str, bytes] = field(default_factory=dict)
    size: int = 0

    def remove(self, id: str) -> None:
        _, stored = self.responses.pop(id)
        self.size -= stored.size
        for item_id in stored.outputs:
            del self.outputs[item_id]

    def expire(self, now: float) -> None:
        while self.responses:
            id, (expiry, _) = next(iter(self.responses.items()))
            if expiry > now:
                return
            self.remove(id)


class ResponseStore:
    """The event loop and the workers both call it."""

    def __init__(self, capacity: int, ttl: float, clock: Callable[[], float] = monotonic) -> None:
        self._capacity = capacity
        self._ttl = ttl
        self._clock = clock
        self._owners: dict[Key, _Owned] = {}
        self._lock = Lock()

    def put(self, key: Key, id: str, stored: StoredResponse) -> bool:
        """False if it is larger than the store. The key that holds the most makes the room."""
        if stored.size > self._capacity:
            return False
        with self._lock:
            own, owners = self._owned(key), self._owners.values()
            while sum(owner.size for owner in owners) + stored.size > self._capacity:
                holders = (owner for owner in owners if owner.responses)
                largest = max(holders, key=lambda o: o.size + (stored.size if o is own else 0))
                largest.remove(next(iter(largest.responses)))
            own.responses[id] = (self._clock() + self._ttl, stored)
            own.outputs.update(stored.outputs)
            own.size += stored.size
        return True

    def get(self, key: Key, id: str) -> StoredResponse | None:
        with self._lock:
            entry = self._owned(key).responses.get(id)
        return entry[1] if entry else None

    def output_item(self, key: Key, id: str) -> bytes | None:
        with self._lock:
            return self._owned(key).outputs.get(id)

    def delete(self, key: Key, id: str) -> bool:
        with self._lock:
            own = self._owned(key)
            if found := id in own.responses:
                own.remove(id)
        return found

    def _owned(self, key: Key) -> _Owned:
        now = self._clock()
        for owner in self._owners.values():
            owner.expire(now)
        self._owners = {each: owner for each, owner in self._owners.items() if owner.responses}
        return self._owners.setdefault(key, _Owned())
