"""AWQ, as AutoAWQ packs it for its GEMM kernels: 4-bit integers, with a scale and a zero point for
each group."""

from dataclasses import dataclass

from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.formats.mixed import LAYERS, Mixed, left_alone
from shardline_checkpoint.formats.packed import UNQUANTIZED, PackedFormat, read_group_size
from shardline_checkpoint.options import Options
from shardline_checkpoint.packing import PackedLayout

_OTHER_PACKING = f"only AutoAWQ's GEMM packing is served. {UNQUANTIZED}"
# AutoAWQ divides their activation's output by `mlp.act.scales`.
_SCALED_ACTIVATIONS = ("starcoder2", "gpt_neox", "gpt_bigcode")


@dataclass(frozen=True, kw_only=True)
class Awq(PackedFormat):
    name: str = "awq"
    markers: tuple[str, ...] = (".qweight",)


def recognize(saved: Options) -> WeightFormat:
    for key in ("version", "format", "checkpoint_format"):
        if saved.get(key, str, "gemm").lower() != "gemm":
            saved.refuse(key, _OTHER_PACKING)
    if saved.raw("backend") == "llm-awq":
        saved.refuse("backend", _OTHER_PACKING)
    if not saved.get("zero_point", bool, True):
        saved.refuse("zero_point", _OTHER_PACKING)
    for key in ("bits", "w_bit"):  # the second names are those of quant_config.json
        if saved.get(key, int, 4) != 4:
            saved.refuse(key, f"AWQ is served in 4 bits only. {UNQUANTIZED}")
    size = read_group_size(saved, "q_group_size" if "w_bit" in saved.values else "group_size", 128)
    form = Awq(layout=PackedLayout(bits=4, has_zeros=True, group_size=size, scale_type="float16"))
    return Mixed(name="awq", rules=(*left_alone(saved, "modules_to_not_convert"), (LAYERS, form)))


def refuse_scaled_activations(config: Options) -> None:
    if config.raw("model_type") in _SCALED_ACTIVATIONS:
        reason = "AWQ scales that family's activations (`mlp.act.scales`), which is not implemented"
        config.refuse("model_type", f"{reason}. {UNQUANTIZED}")
