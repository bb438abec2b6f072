"""The inputs of one forward pass, declared once: replay and graph capture follow from this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from shardline_shards.inputs.chunks import Chunks
from shardline_shards.inputs.slots import Slots


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of several sequences laid end to end, and where their context is cached.

    Every tensor is int32, contiguous, and on the backend's device, and grows by one along its
    first axis with each decoding sequence. A tuple has a tensor for each cache group.

    The recurrent group's table is one wide, and names the state that a sequence starts from, or
    -1 for zeros. Its slots name the block that gets the state after each token, or -1 for none.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], within each token's own sequence
    cache_slots: tuple[Tensor, ...]  # [tokens]: block * block_size + offset, for its key and value
    query_starts: Tensor  # [sequences + 1]: where each sequence's tokens begin, then the total
    context_lengths: Tensor  # [sequences], counting the tokens of this step
    block_tables: tuple[Tensor, ...]  # [sequences, width]; arbitrary where no query can see
    adapter_slots: Tensor  # [tokens]; -1 for the base model
    max_query_length: int  # 1 in a step that only decodes
    max_context_length: int  # an upper bound on context_lengths

    @classmethod
    def of(cls, chunks: Chunks, slots: Slots, max_context_length: int | None = None) -> "Batch":
        _, owners, positions = chunks.tokens()
        size, tables, upload = slots.block_size, slots.block_tables, slots.upload
        columns, offsets = np.divmod(positions, size)
        longest = max_context_length or int(chunks.ends.max())
        cache_slots = [*tables[:, owners, columns] * size + offsets]
        block_tables = [*tables[:, chunks.slots, : -(-longest // size)]]
        if len(chunks.state_reads):
            cache_slots.append(chunks.state_blocks())
            block_tables.append(chunks.state_reads[:, None])
        return cls(
            token_ids=slots.tokens_at(owners, positions),
            positions=upload(positions),
            cache_slots=tuple(map(upload, cache_slots)),
            query_starts=upload(chunks.offsets),
            context_lengths=upload(chunks.ends),
            block_tables=tuple(map(upload, block_tables)),
            adapter_slots=upload(slots.adapters[owners]),
            max_query_length=int(chunks.lengths.max()),
            max_context_length=longest,
        )

    def tensors(self) -> Iterator[Tensor]:
        for name in self.__slots__:
            if isinstance(value := getattr(self, name), tuple):
                yield from value
            elif isinstance(value, Tensor):
                yield value

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """With each tensor changed."""

        def changed(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(change, value))
            return change(value) if isinstance(value, Tensor) else value

        return Batch(*(changed(getattr(self, name)) for name in self.__slots__))


# A batch of that many decodes, which touch no sequence's blocks and have the widest tables.
Padding = Callable[[int], Batch]
