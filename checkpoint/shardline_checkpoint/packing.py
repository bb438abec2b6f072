"""The packed layouts onto which every weight format maps, and the memory that each takes.

    weight = (value(code) - zero) * (scale * super_scale) + minimum * super_minimum

in float32 and in that order, leaving out what a layout does not have. A row's inputs come in
groups, each with its own zero, scale and minimum, and the groups in super-groups. The last of
either may be short. Everything is stored for each row, so rows can be cut and stacked anywhere: a
format repeats a scale that several rows share.
"""

from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Literal

Values = Literal["integer", "codebook", "float8_e4m3fn", "float8_e5m2"]
Float = Literal["float32", "float16", "bfloat16"]
# "uint4" is a uint8 with the scale in its low half and the minimum in its high half.
Scale = Float | Literal["float8_e4m3fn", "float8_e8m0fnu", "int8", "uint4"]

# For each width of code, its bits in `codes` and those above them, in `high_codes`.
PLANES = {2: (2, 0), 3: (2, 1), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}
_SMALLEST_CUT_GROUP = 32  # below this, repeated scales would take too much memory
_ITEM_SIZES = {"float32": 4, "int32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True, kw_only=True)
class PackedLayout:
    bits: int
    values: Values = "integer"  # an integer code is unsigned
    zero: int = 0  # of every group; a signed code is stored with 2 ** (bits - 1) added
    has_zeros: bool = False  # instead, each group has its own
    group_size: int | None = None  # a multiple of 16, or None for a whole row
    indexed_groups: int = 0  # instead, each input names one of this many groups (`desc_act`)
    scale_type: Scale = "float32"  # of the minimums too
    has_minimums: bool = False
    super_type: Float | None = None  # None if there are no super-groups
    super_size: int | None = None  # in inputs, or None for a whole row
    super_divides: bool = False  # scale / super_scale

    def groups(self, inputs: int) -> int:
        return self.indexed_groups or _count(inputs, self.group_size)

    def tensors(self, rows: int, inputs: int) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The type and shape of each tensor that a matrix has."""
        low, high = PLANES[self.bits]
        groups, supers = (rows, self.groups(inputs)), (rows, _count(inputs, self.super_size))
        halves = self.scale_type == "uint4"
        types_and_shapes = {
            "codes": ("uint8", (rows, _count(inputs * low, 8))),
            "high_codes": ("uint8" if high else None, (rows, _count(inputs * high, 8))),
            "scales": ("uint8" if halves else self.scale_type, groups),
            "zeros": ("uint8" if self.has_zeros else None, groups),
            "minimums": (self.scale_type if self.has_minimums and not halves else None, groups),
            "super_scales": (self.super_type, supers),
            "super_minimums": (self.super_type if self.has_minimums else None, supers),
            "codebook": ("float32" if self.values == "codebook" else None, (1 << self.bits,)),
            "group_index": ("int32" if self.indexed_groups else None, (inputs,)),
        }
        return {name: (kind, shape) for name, (kind, shape) in types_and_shapes.items() if kind}

    def nbytes(self, rows: int, inputs: int) -> int:
        tensors = self.tensors(rows, inputs).values()
        return sum(_ITEM_SIZES.get(kind, 1) * prod(shape) for kind, shape in tensors)

    def cut(self, columns: range) -> "PackedLayout":
        """The layout of a slice of the inputs. A cut inside a group makes the groups smaller, or,
        if they would be tiny, indexed. Indexed groups are all kept, since any may be used."""
        if self.group_size is None:
            return self
        skipped = columns.start % self.group_size
        super_size = self.super_size and gcd(self.super_size, columns.start - skipped)
        if not skipped or (gcd(self.group_size, skipped) >= _SMALLEST_CUT_GROUP and not super_size):
            return replace(self, group_size=gcd(self.group_size, skipped), super_size=super_size)
        if super_size:
            raise ValueError(f"a cut at {columns.start} parts a group of {self.group_size} inputs")
        groups = _count(skipped + len(columns), self.group_size)
        return replace(self, group_size=None, indexed_groups=groups)


def _count(items: int, size: int | None) -> int:
    return 1 if size is None else -(-items // size)
