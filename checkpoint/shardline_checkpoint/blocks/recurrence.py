"""A gated delta-net or Mamba-2 layer. The shards' backends/recurrence.py has the mathematics."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf

from shardline_checkpoint.blocks.base import BlockLayout, BlockSpec
from shardline_checkpoint.layout import Projection, Slicer
from shardline_checkpoint.split import HeadShare, scaled, split_heads

_FLOAT32 = 4  # bytes


@dataclass(frozen=True)
class Place:
    """Where one kind of input lies among a tensor's rows. Each group of heads has a run of it."""

    name: str
    outputs: int  # of the whole tensor
    first: int
    stride: int | None = None  # from one group's run to the next, if they are not end to end


@dataclass(frozen=True, kw_only=True)
class RecurrenceSpec(BlockSpec):
    module: str
    delta_rule: bool
    heads: int
    groups: int
    key_size: int
    value_size: int
    taps: int
    inputs: tuple[Place, ...]  # gates, queries, keys, values, steps, and the delta rule's strengths
    channels: tuple[int, int, int]  # the filter's first rows for queries, keys and values
    biased: bool = False
    filter_bias: bool = False
    step_limits: tuple[float, float] = (0.0, inf)

    @property
    def channel_count(self) -> int:
        return 2 * self.groups * self.key_size + self.heads * self.value_size

    def layout(self, slicer: Slicer) -> "RecurrenceLayout":
        size, each = self.value_size, self.heads // self.groups
        shares = split_heads(self.heads, self.groups, size, slicer.ranks, slicer.group_size)
        share = shares[slicer.rank]
        # For each kind of input: this rank's rows if all lay end to end, and a group's many.
        wide, narrow = (scaled(share.heads, size), each * size), (share.heads, each)
        shared = scaled(share.kv_heads, self.key_size), self.key_size
        kinds = wide, shared, shared, wide, narrow, narrow
        pieces = (
            slicer.piece(
                f"{self.module}.{place.name}",
                place.outputs,
                (place.first + row // run * (place.stride or run) + row % run for row in rows),
            )
            for place, (rows, run) in zip(self.inputs, kinds, strict=False)
        )
        mixed = zip(self.channels, kinds[1:4], strict=True)
        results = [scaled(own.heads, size) for own in shares]
        return RecurrenceLayout(
            self,
            share,
            slicer.stacked(pieces, self.biased),
            slicer.second(f"{self.module}.out_proj", results, self.biased),
            tuple(first + row for first, (rows, _) in mixed for row in rows),
        )


@dataclass(frozen=True)
class RecurrenceLayout(BlockLayout):
    spec: RecurrenceSpec
    share: HeadShare  # its KV heads are the groups
    inputs: Projection
    out: Projection
    channels: tuple[int, ...]  # this rank's rows of the filter

    def projections(self) -> Iterable[Projection]:
        return self.inputs, self.out

    def vector_values(self) -> int:
        filters = len(self.channels) * (self.spec.taps + 1)
        return filters + 3 * len(self.share.heads) + len(self.out.columns)

    def state_bytes(self) -> int:
        spec = self.spec
        heads = len(self.share.heads) * spec.key_size * spec.value_size
        return _FLOAT32 * (heads + (spec.taps - 1) * len(self.channels))
