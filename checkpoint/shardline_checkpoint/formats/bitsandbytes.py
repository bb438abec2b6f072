"""bitsandbytes: int8 with a scale for each row, and NF4 and FP4 with one for each block."""

from dataclasses import dataclass
from typing import Literal

from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.options import Options
from shardline_checkpoint.packing import PackedLayout

Name = Literal["bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"]


@dataclass(frozen=True, kw_only=True)
class Bitsandbytes(WeightFormat):
    kind: Literal["int8", "nf4", "fp4"]
    packages: tuple[str, ...] = ("bitsandbytes",)  # a saved checkpoint needs its CUDA kernels

    @property
    def layout(self) -> PackedLayout:
        if self.kind == "int8":
            return PackedLayout(bits=8, zero=128)
        return PackedLayout(bits=4, values="codebook", group_size=self.group_size)

    def matrix_bytes(self, rows: int, inputs: int, columns: range, float_size: int) -> int:
        return self.layout.nbytes(rows, len(columns))


_INT8 = Bitsandbytes(  # TGI captures no graphs for it either
    name="bitsandbytes", kind="int8", markers=(".SCB",), tolerance=0.03, graphs_by_default=False
)
_FOUR_BIT: dict[str, Bitsandbytes] = {
    kind: Bitsandbytes(
        name=f"bitsandbytes-{kind}",
        kind=kind,
        markers=(f".weight.quant_state.bitsandbytes__{kind}",),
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
