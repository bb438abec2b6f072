"""The inputs of one forward pass, declared once: replay and graph capture follow from this."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from shardline_shards.inputs.chunks import Chunks
from shardline_shards.inputs.images import Images, Piece, Placeholders
from shardline_shards.inputs.slots import Slots


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of several sequences laid end to end, and where their context is cached.

    Every tensor is contiguous and on the backend's device, and grows by one along its first axis
    with each decoding sequence. All but the states are int32. A tuple has one for each cache group.

    The recurrent group's table is one wide, and names the state that a sequence starts from, or
    -1 for zeros. Its slots name the block that gets the state after each token, or -1 for none.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], as the model counts them: a grid takes fewer than its tokens
    cache_slots: tuple[Tensor, ...]  # [tokens]: block * block_size + offset, for its key and value
    query_starts: Tensor  # [sequences + 1]: where each sequence's tokens begin, then the total
    context_lengths: Tensor  # [sequences], counting the tokens of this step
    block_tables: tuple[Tensor, ...]  # [sequences, width]; arbitrary where no query can see
    adapter_slots: Tensor  # [tokens]; -1 for the base model
    span_ends: Tensor  # [tokens]: of its image, or of the prompt that an encoder reads; else 0
    max_query_length: int  # 1 in a step that only decodes
    max_context_length: int  # an upper bound on context_lengths
    images: Images | None = None  # if any token is a placeholder
    halves: "Halves | None" = None  # if any token is for an encoder
    target_states: Tensor | None = None  # [tokens, width], for a multi-token head

    @property
    def is_plain(self) -> bool:
        """Only such a batch can be replayed."""
        return self.images is None and self.halves is None

    @classmethod
    def of(
        cls,
        chunks: Chunks,
        slots: Slots,
        max_context_length: int | None = None,
        embeddings: Callable[[list[Piece]], Tensor] | None = None,
    ) -> "Batch":
        batch = cls._of(chunks, slots, max_context_length, embeddings)
        sources = slots.source_lengths[chunks.slots]
        if not (chunks.starts < sources).any():
            return batch
        read = chunks.cut(chunks.starts, sources)
        written = chunks.cut(np.maximum(chunks.starts, sources), chunks.ends)
        _, owners, places = chunks.tokens()
        rows = slots.upload(np.flatnonzero(places >= slots.source_lengths[owners])).long()
        target = cls._of(written, slots) if len(rows) else None
        return replace(batch, halves=Halves(cls._of(read, slots), target, rows))

    @classmethod
    def _of(
        cls,
        chunks: Chunks,
        slots: Slots,
        max_context_length: int | None = None,
        embeddings: Callable[[list[Piece]], Tensor] | None = None,
    ) -> "Batch":
        _, owners, places = chunks.tokens()
        size, tables, upload = slots.block_size, slots.block_tables, slots.upload
        columns, offsets = np.divmod(places, size)
        longest = max_context_length or int(chunks.ends.max())
        cache_slots = [*tables[:, owners, columns] * size + offsets]
        block_tables = [*tables[:, chunks.slots, : -(-longest // size)]]
        if len(chunks.state_reads):
            cache_slots.append(chunks.state_blocks())
            block_tables.append(chunks.state_reads[:, None])
        positions, span_ends, images = places, slots.source_lengths[owners], None
        if slots.images and embeddings:
            positions = places - slots.saved_positions[owners]
            images = _images(chunks, slots, Placeholders(positions, span_ends), embeddings)
        return cls(
            token_ids=slots.tokens_at(owners, places),
            positions=upload(positions),
            cache_slots=tuple(map(upload, cache_slots)),
            query_starts=upload(chunks.offsets),
            context_lengths=upload(chunks.ends),
            block_tables=tuple(map(upload, block_tables)),
            adapter_slots=upload(slots.adapters[owners]),
            span_ends=upload(span_ends),
            max_query_length=int(chunks.lengths.max()),
            max_context_length=longest,
            images=images,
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


@dataclass(frozen=True, slots=True)
class Halves:
    """An encoder-decoder's batch, as its encoder's tokens and its decoder's."""

    source: Batch
    target: Batch | None
    target_rows: Tensor  # int64: where those lie in the whole


def _images(
    chunks: Chunks,
    slots: Slots,
    found: Placeholders,
    embeddings: Callable[[list[Piece]], Tensor],
) -> Images | None:
    columns = (each.tolist() for each in (chunks.slots, chunks.starts, chunks.ends, chunks.offsets))
    for slot, start, end, offset in zip(*columns, strict=False):
        if (runs := slots.images.get(slot)) and start < runs[-1].start + runs[-1].length:
            found.add(runs, start, end, offset)
    if not found.rows:
        return None
    rows, axes = (slots.upload(each).long() for each in (np.concatenate(found.rows), found.axes()))
    return Images(rows, embeddings(found.pieces), axes)


# A batch of that many decodes, which touch no sequence's blocks and have the widest tables.
Padding = Callable[[int], Batch]
