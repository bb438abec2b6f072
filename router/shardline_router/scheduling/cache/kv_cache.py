"""Gives sequences their blocks, and shares the full ones by prefix.

Shards run steps in order. So a block may be handed on while a step in flight still uses it, and
may be shared as soon as the step that fills it is planned.
"""

from array import array
from hashlib import sha256
from itertools import takewhile

from shardline_router.scheduling.cache.blocks import BlockPool
from shardline_router.scheduling.sequence import Sequence


class KvCache:
    def __init__(self, block_count: int, block_size: int, share_prefixes: bool) -> None:
        self.pool = BlockPool(block_count)
        self.block_size = block_size
        self._share_prefixes = share_prefixes

    def blocks_for(self, positions: int) -> int:
        return -(-positions // self.block_size)

    def has_room(self, sequences: list[Sequence]) -> bool:
        """Whether all can be attached. Their prefixes are looked up only if that could matter."""
        unshared = sum([self.blocks_for(len(each.tokens)) for each in sequences])
        available = self.pool.available
        return unshared <= available or sum(map(self._demand, sequences)) <= available

    def attach(self, sequence: Sequence) -> None:
        """Give a sequence without blocks enough for all its tokens, cached ones first."""
        sequence.blocks = self._cached_prefix(sequence)
        for block in sequence.blocks:
            self.pool.share(block)
        sequence.published = len(sequence.blocks)
        sequence.planned = len(sequence.blocks) * self.block_size
        self.grow(sequence, len(sequence.tokens))

    def reattach(self, sequence: Sequence) -> None:
        """Before its first row, pick up what its neighbours have planned since `attach`."""
        self.detach(sequence)
        self.attach(sequence)

    def grow(self, sequence: Sequence, positions: int) -> bool:
        """Cover that many positions, or change nothing and return False."""
        missing = self.blocks_for(positions) - len(sequence.blocks)
        if missing > self.pool.available:
            return False
        sequence.blocks.extend(self.pool.allocate() for _ in range(missing))
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer for sharing the blocks that are fully planned and whose tokens are all known."""
        full = min(sequence.planned, len(sequence.tokens)) // self.block_size
        while self._share_prefixes and sequence.published < full:
            index = sequence.published
            self.pool.publish(sequence.blocks[index], self.key(sequence, index))
            sequence.published += 1

    def detach(self, sequence: Sequence) -> None:
        self.publish(sequence)
        for block in reversed(sequence.blocks):  # so that a prefix outlives its continuations
            self.pool.release(block)
        sequence.blocks = []
        sequence.planned = sequence.published = sequence.blocks_sent = 0
        sequence.decoding = False

    def serves(self, sequence: Sequence) -> bool:
        """Whether it may start from cached blocks. Scoring a prompt needs all its logits."""
        return self._share_prefixes and not sequence.scores_prompt

    def _demand(self, sequence: Sequence) -> int:
        """The most by which `attach` would lower the pool's available blocks."""
        # An idle block may be evicted first, which would cut off all that follow it.
        shared = list(takewhile(self.pool.is_in_use, self._cached_prefix(sequence)))
        return self.blocks_for(len(sequence.tokens)) - len(shared)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        blocks: list[int] = []
        if self.serves(sequence):
            # The last token is always computed, since its logits are needed.
            for index in range((len(sequence.tokens) - 1) // self.block_size):
                block = self.pool.find(self.key(sequence, index))
                if block is None:
                    break
                blocks.append(block)
        return blocks

    def key(self, sequence: Sequence, index: int) -> bytes:
        """A digest of the salt and of every token up to the end of that block."""
        keys = sequence.block_keys
        while len(keys) <= index:
            start = len(keys) * self.block_size
            parent = keys[-1] if keys else _salt_key(sequence.request.cache_salt)
            tokens = array("I", sequence.tokens[start : start + self.block_size])
            keys.append(sha256(b"block" + parent + tokens.tobytes()).digest())
        return keys[index]


def _salt_key(salt: str) -> bytes:
    return sha256(b"salt" + salt.encode(errors="surrogatepass")).digest()
