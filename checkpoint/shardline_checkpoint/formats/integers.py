"""What the formats of grouped integers share."""

from dataclasses import dataclass, replace

from shardline_checkpoint.formats.packed import PackedFormat
from shardline_checkpoint.packing import Float, PackedLayout


@dataclass(frozen=True, kw_only=True)
class Integers(PackedFormat):
    reordered: bool = False  # a group's inputs are scattered over the row (activation order)

    def layout_for(self, inputs: int) -> PackedLayout:
        if not self.reordered or self.layout.group_size is None:
            return self.layout
        return replace(self.layout, group_size=None, indexed_groups=self.layout.groups(inputs))


def integer_layout(
    bits: int, group_size: int | None, symmetric: bool, scale: Float
) -> PackedLayout:
    return PackedLayout(
        bits=bits,
        zero=1 << bits - 1 if symmetric else 0,
        has_zeros=not symmetric,
        group_size=group_size,
        scale_type=scale,
    )
