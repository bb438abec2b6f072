"""4-bit floats (E2M1). MXFP4 has a power of two for each 32 inputs. NVFP4 has an 8-bit float for
each 16, and a float32 for the matrix."""

from dataclasses import dataclass, replace

from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.formats.mixed import LAYERS, Mixed, left_alone
from shardline_checkpoint.formats.packed import PackedFormat
from shardline_checkpoint.options import Options
from shardline_checkpoint.packing import PackedLayout


@dataclass(frozen=True, kw_only=True)
class Fp4(PackedFormat):
    """The libraries agree on the bytes, and differ in the names of the tensors."""

    codes: str
    scales: str = ".weight_scale"
    matrix_scale: str | None = None


_MX = PackedLayout(bits=4, values="codebook", group_size=32, scale_type="float8_e8m0fnu")
_NV = replace(_MX, group_size=16, scale_type="float8_e4m3fn", super_type="float32")


def mxfp4(codes: str, scales: str = ".weight_scale") -> Fp4:
    return Fp4(name="mxfp4", layout=_MX, codes=codes, scales=scales, markers=(scales,))


def nvfp4(codes: str, matrix_scale: str, *, divides: bool) -> Fp4:
    layout, markers = replace(_NV, super_divides=divides), (matrix_scale,)
    return Fp4(name="nvfp4", layout=layout, codes=codes, matrix_scale=matrix_scale, markers=markers)


def recognize(saved: Options) -> WeightFormat:
    """MXFP4 as transformers saves it."""
    form = mxfp4(".weight_blocks", ".weight_scales")
    return Mixed(name="mxfp4", rules=(*left_alone(saved, "modules_to_not_convert"), (LAYERS, form)))
