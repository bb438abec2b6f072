"""What --quantize makes of floats as they load, with no calibration data and no other package."""

from dataclasses import dataclass

from shardline_checkpoint.formats.packed import PackedFormat
from shardline_checkpoint.packing import PackedLayout


@dataclass(frozen=True, kw_only=True)
class Rounded(PackedFormat):
    """8 bits, with a scale for each row."""

    saved: bool = False


@dataclass(frozen=True, kw_only=True)
class Searched(PackedFormat):
    """4 bits in small groups, each with the scale that gives the least error."""

    saved: bool = False


INT8 = Rounded(name="int8", layout=PackedLayout(bits=8, zero=128))
FP8 = Rounded(name="fp8", layout=PackedLayout(bits=8, values="float8_e4m3fn"))
# Lloyd's algorithm on groups of 16 normal values, each divided by the one furthest from 0. A scale
# has that value's sign, so only one end needs to reach 1. In 32nds, CPUs multiply them as bytes.
INT4_CODEBOOK = tuple(
    n / 32 for n in (-29, -23, -18, -14, -10, -7, -3, 0, 3, 6, 9, 13, 17, 21, 26, 32)
)
INT4 = Searched(
    name="int4",
    layout=PackedLayout(
        bits=4, values="codebook", group_size=16, scale_type="int8", super_type="float32"
    ),
    group_size=16,
    alternative="--quantize int8 or no quantisation",
)
