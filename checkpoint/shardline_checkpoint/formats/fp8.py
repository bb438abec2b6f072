"""8-bit floats, with a scale for the matrix, for each row, or for each block."""

from dataclasses import dataclass

from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.formats.mixed import LAYERS, Mixed, left_alone
from shardline_checkpoint.formats.packed import UNQUANTIZED, PackedFormat, read_block
from shardline_checkpoint.options import Options
from shardline_checkpoint.packing import PackedLayout


@dataclass(frozen=True, kw_only=True)
class Fp8(PackedFormat):
    name: str = "fp8"
    # Weights are multiplied by either; the second is the inverse of what quantised them.
    markers: tuple[str, ...] = (".weight_scale", ".weight_scale_inv")
    block_rows: int = 1  # that share their scales


def fp8(block: tuple[int, int] | None = None, *, powers_of_two: bool = False) -> Fp8:
    """With no block, a matrix has one scale or one for each row."""
    rows, columns = block or (1, None)
    layout = PackedLayout(
        bits=8,
        values="float8_e4m3fn",
        group_size=columns,
        scale_type="float8_e8m0fnu" if powers_of_two else "float32",
    )
    return Fp8(layout=layout, block_rows=rows)


MXFP8 = fp8((1, 32), powers_of_two=True)


def recognize(saved: Options) -> WeightFormat:
    """As DeepSeek, Qwen, transformers, AutoFP8 and FBGEMM save it."""
    if saved.get("fmt", str, "e4m3") not in ("e4m3", "e4m3fn", "e5m2"):
        saved.refuse("fmt", f"only e4m3 and e5m2 are served. {UNQUANTIZED}")
    ignored = left_alone(saved, "modules_to_not_convert", "ignored_layers")
    return Mixed(
        name="fp8", rules=(*ignored, (LAYERS, fp8(read_block(saved, "weight_block_size"))))
    )
