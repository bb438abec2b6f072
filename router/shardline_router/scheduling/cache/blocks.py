"""The blocks of one cache group, on one replica."""

from collections import OrderedDict


class BlockPool:
    """Reference-counted blocks, some of them findable by a key.

    A block is in use, idle (unused, but still findable), or free. Free blocks are taken first,
    the latest freed before any that was never used, so that the shards touch few pages. Then
    idle ones are evicted, least recently used first.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._freed: list[int] = []
        self._first_unused = 0
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return self.count - len(self._references)

    def is_in_use(self, block: int) -> bool:
        return block in self._references

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def allocate(self) -> int:
        """Needs `available` > 0."""
        if self._freed:
            block = self._freed.pop()
        elif self._first_unused < self.count:
            block = self._first_unused
            self._first_unused += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._references[block] = 1
        return block

    def share(self, block: int) -> None:
        """Take a reference to a block that `find` returned."""
        self._idle.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block] == 0:
            del self._references[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._freed.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Make a block in use findable, unless another already holds the same content."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def touch(self, key: bytes) -> None:
        """Make an idle block the last to be evicted."""
        if (block := self._block_of.get(key, -1)) in self._idle:
            self._idle.move_to_end(block)

    def forget(self, key: bytes) -> None:
        if (block := self._block_of.pop(key, None)) is not None:
            del self._key_of[block]
            if block in self._idle:
                del self._idle[block]
                self._freed.append(block)

    def forget_all(self) -> None:
        for key in list(self._block_of):
            self.forget(key)
