"""The blocks of the recurrent cache group. Each holds a whole state: that after some tokens.

A running sequence owns one block, and updates it in place. So states never preempt anybody. It
borrows more while there are any: one for each draft, which may be rejected, and one for each
snapshot. A state cannot be cut short, so a prefix is reused only where a snapshot was left:

- One to two blocks before a prompt's end. A template may write the opening of the reply
  differently once that is history, as Qwen's does with thinking.
- Where a prompt parts from an earlier one, as the cached keys show: after a system prompt, say.
- At the last full block that the sequence has reached. This one moves along with it.
"""

from dataclasses import dataclass, field

from shardline_router.scheduling.cache.blocks import BlockPool
from shardline_router.scheduling.cache.manager import Keys

_LEAST_GAIN = 3  # blocks that a snapshot at a fork must save. A chat's next turn shows fewer


@dataclass(slots=True)
class StateTable:
    """The blocks that a sequence holds. Each number besides is a length, in tokens."""

    own: int  # has its latest state, unless `kept` does
    kept: dict[int, int]  # by length: snapshots, and the states after drafts
    prompt_end: int  # of the prompt's last full block
    lasting: list[int]  # where it leaves the snapshots that do not move, last first
    unpublished: set[int] = field(default_factory=set)  # snapshots in `kept`
    moving_key: bytes | None = None


class StateManager:
    def __init__(self, count: int, block_size: int, share_prefixes: bool) -> None:
        self.pool = BlockPool(count)
        self._block_size = block_size
        self._share_prefixes = share_prefixes

    def longest_hit(self, keys: Keys, limit: int) -> int:
        """The most leading blocks, up to `limit`, after which there is a snapshot."""
        hits = (hit for hit in range(limit, 0, -1) if self.pool.find(keys(hit - 1)) is not None)
        return next(hits, 0)

    def attach(self, keys: Keys, hit: int, fork: int, prompt_length: int) -> StateTable:
        """Needs one block. The other groups have `fork` leading blocks of the prompt."""
        size, kept = self._block_size, {}
        snapshot = self.pool.find(keys(hit - 1)) if hit else None
        if snapshot is not None and self.pool.available + self.pool.is_in_use(snapshot) > 1:
            self.pool.share(snapshot)
            kept[hit * size] = snapshot
        own = self.pool.allocate()  # if the snapshot was the one block left, it is now its own
        full = prompt_length // size
        columns = [full - 1, fork] if hit + _LEAST_GAIN <= fork < full - 1 else [full - 1]
        return StateTable(own, kept, full * size, [each * size for each in columns if each > 0])

    def route(
        self, table: StateTable, start: int, end: int, drafts: int
    ) -> tuple[int, dict[int, int]]:
        """The block that a chunk reads, and by length those that it writes.

        Its drafts come after `end`. They need that many blocks.
        """
        kept, last = table.kept, end + drafts
        for length in range(end + 1, last + 1):
            kept[length] = self.pool.allocate()
        for length in self._snapshots(table, start, last) if self._share_prefixes else ():
            if length not in kept and self.pool.available:
                kept[length] = self.pool.allocate()
            if length in kept:
                table.unpublished.add(length)
        writes = {end: table.own} | {n: block for n, block in kept.items() if n > start}
        return kept.get(start, table.own) if start else -1, writes

    def publish(self, table: StateTable, keys: Keys, known: int) -> None:
        """Offer the snapshots that follow no more than `known` tokens."""
        for length in sorted(each for each in table.unpublished if each <= known):
            table.unpublished.remove(length)
            self.pool.publish(table.kept[length], key := self._key(keys, length))
            if length in table.lasting:
                continue
            if table.moving_key is not None:
                self.pool.forget(table.moving_key)
            table.moving_key = key
            for earlier in table.lasting:  # or a long reply would outlive them
                self.pool.touch(self._key(keys, earlier))

    def trim(self, table: StateTable, length: int) -> None:
        """Give back what it has passed, and rejected drafts. No draft may be in flight."""
        for other in list(table.kept):
            if other > length or (other < length and other not in table.unpublished):
                table.unpublished.discard(other)
                self.pool.release(table.kept.pop(other))

    def detach(self, table: StateTable, keys: Keys, length: int, known: int) -> None:
        """A latest state that ends a block is a snapshot for nothing."""
        if self._share_prefixes and 0 < length <= known and length % self._block_size == 0:
            self.pool.publish(table.kept.get(length, table.own), self._key(keys, length))
        for block in (*table.kept.values(), table.own):
            self.pool.release(block)

    def _snapshots(self, table: StateTable, start: int, end: int) -> list[int]:
        moving = end - end % self._block_size
        # The snapshot before the prompt's end serves nearly as well as one at it.
        lengths = table.lasting if moving == table.prompt_end else [*table.lasting, moving]
        return [length for length in lengths if start < length <= end]

    def _key(self, keys: Keys, length: int) -> bytes:
        return keys(length // self._block_size - 1)
