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

    def add_chunk(self, sequence: Sequence, length: int, samples: int) -> None:
        """Continue a sequence from where it is planned to, telling the shards what they lack."""
        slot, allocation = sequence.slot, sequence.allocation
        if allocation.unsent:
            if not allocation.joined:
                tokens = tuple(sequence.tokens)
                self.joins.append(
                    Join(slot, sequence, tokens, sequence.scores_prompt, sequence.adapter_slot)
                )
            for entry in allocation.unsent:
                self.new_blocks += (slot, *entry)
            allocation.joined, allocation.unsent = True, []
        if samples and sequence.mask is not None:
            self.masks[len(self.slots)] = sequence.mask
        self.sequences.append(sequence)
        self.slots.append(slot)
        self.starts.append(sequence.planned)
        self.lengths.append(length)
        self.sample_counts.append(samples)


# A token that a sequence has accepted: the sequence, its chunk, the token's offset in the step's
# token_ids, its place in the chunk, and why it is the last. A plain tuple, for speed.
Sampled = tuple[Sequence, int, int, int, FinishReason | None]
