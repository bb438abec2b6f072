"""bitsandbytes: int8 with a scale for each row, and NF4 and FP4 with one for each block."""

from dataclasses import dataclass
from typing import Literal

from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.formats.packed import PackedFormat
from shardline_checkpoint.options import Options
from shardline_checkpoint.packing import PackedLayout

Name = Literal["bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"]


@dataclass(frozen=True, kw_only=True)
class Bitsandbytes(PackedFormat):
    kind: Literal["int8", "nf4", "fp4"]
    packages: tuple[str, ...] = ("bitsandbytes",)
    saved: bool = False


_INT8 = Bitsandbytes(
    name="bitsandbytes", kind="int8", markers=(".SCB",), layout=PackedLayout(bits=8, zero=128)
)
_FOUR_BIT: dict[str, Bitsandbytes] = {
    kind: Bitsandbytes(
        name=f"bitsandbytes-{kind}",
        kind=kind,
        markers=(f".weight.quant_state.bitsandbytes__{kind}",),
        layout=PackedLayout(bits=4, values="codebook", group_size=64),
        group_size=64,
        alternative="--quantize bitsandbytes (int8) or no quantisation",
    )
    for kind in ("nf4", "fp4")
}
FORMATS = (_INT8, *_FOUR_BIT.values())


def recognize(saved: Options) -> WeightFormat | None:
    def is_set(key: str) -> bool:  # transformers also writes these with an underscore
        return saved.get(key, bool, saved.get(f"_{key}", bool, False))

    if is_set("load_in_4bit"):
        return saved.choice("bnb_4bit_quant_type", _FOUR_BIT, "fp4")
    return _INT8 if is_set("load_in_8bit") else None
