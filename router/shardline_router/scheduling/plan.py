"""One step, as the scheduler hands it out and takes it back."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shardline_checkpoint.adapters.adapter import Adapter
from shardline_router.events import FinishReason
from shardline_router.request import ImageRun
from shardline_router.scheduling.sequence import Sequence

Method = Literal["prefill", "decode"]


class Join(NamedTuple):
    slot: int
    sequence: Sequence
    token_ids: tuple[int, ...]
    score_prompt: bool
    adapter_slot: int | None


@dataclass(slots=True)
class Plan:
    """The fields of shard.proto's Step, with the sequence of each chunk beside them."""

    id: int
    adapter_loads: dict[int, Adapter] = field(default_factory=dict)  # by slot; sent before it
    joins: list[Join] = field(default_factory=list)
    new_blocks: list[int] = field(default_factory=list)
    sequences: list[Sequence] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    sample_counts: list[int] = field(default_factory=list)
    draft_ids: list[int] = field(default_factory=list)
    masks: dict[int, bytes] = field(default_factory=dict)  # by chunk
    state_reads: list[int] = field(default_factory=list)
    state_writes: list[int] = field(default_factory=list)
    dropped_runs: list[bytes] = field(default_factory=list)
    encodes: list[ImageRun] = field(default_factory=list)
    decodes: int = 0  # chunks; they come first
    prefill_tokens: int = 0

    @property
    def method(self) -> Method:
        return "prefill" if self.prefill_tokens else "decode"

    def add_chunks(self, sequences: list[Sequence], length: int, samples: int) -> None:
        """Continue each from where it is planned to."""
        self.sequences += sequences
        self.slots += [sequence.slot for sequence in sequences]
        self.starts += [sequence.planned for sequence in sequences]
        self.lengths += [length] * len(sequences)
        self.sample_counts += [samples] * len(sequences)

    def inform_shards(self, chunk: int) -> None:
        """Of what they lack for that chunk: its sequence's tokens, new blocks and mask."""
        sequence = self.sequences[chunk]
        slot, allocation = sequence.slot, sequence.allocation
        if not allocation.joined:
            tokens = tuple(sequence.tokens)
            self.joins.append(
                Join(slot, sequence, tokens, sequence.scores_prompt, sequence.adapter_slot)
            )
        for entry in allocation.unsent:
            self.new_blocks += (slot, *entry)
        allocation.joined, allocation.unsent = True, []
        if self.sample_counts[chunk] and sequence.mask is not None:
            self.masks[chunk] = sequence.mask


# A token that a sequence has accepted: the sequence, its chunk, the token's offset in the step's
# token_ids, its place in the chunk, and why it is the last. A plain tuple, for speed.
Sampled = tuple[Sequence, int, int, int, FinishReason | None]
