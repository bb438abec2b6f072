"""compressed-tensors, which llm-compressor writes: groups of modules, each with a scheme."""

from dataclasses import dataclass

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats.base import FLOATS, WeightFormat
from shardline_checkpoint.formats.fp4 import mxfp4, nvfp4
from shardline_checkpoint.formats.fp8 import MXFP8, fp8
from shardline_checkpoint.formats.integers import Integers, integer_layout
from shardline_checkpoint.formats.mixed import Mixed, Modules, left_alone
from shardline_checkpoint.formats.packed import UNQUANTIZED, read_block, read_group_size
from shardline_checkpoint.options import Options
from shardline_checkpoint.packing import PLANES

_NAME = "compressed-tensors"
_PACKINGS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


@dataclass(frozen=True, kw_only=True)
class CompressedIntegers(Integers):
    """Signed integers, packed in int32 or one to an int8."""

    markers: tuple[str, ...] = (".weight_scale",)
    block_rows: int = 1  # that share their scales


def recognize(saved: Options) -> WeightFormat:
    sparsity = saved.get("sparsity_config", dict, {})
    if sparsity.get("format", "dense") != "dense":
        saved.refuse("sparsity_config", f"sparse packings are not served. {UNQUANTIZED}")
    if saved.get("transform_config", dict, {}).get("config_groups"):
        saved.refuse("transform_config", f"transformed weights are not served. {UNQUANTIZED}")
    schemes = []
    for name, values in saved.get("config_groups", dict, {}).items():
        if not isinstance(values, dict):
            saved.refuse("config_groups", f"{name} must spell out its scheme")
        group = Options(values, f"{name} of {saved.where}")
        schemes.append((Modules.read(group, "targets"), _format(group, saved)))
    if not any(form.name for _, form in schemes):  # it has only sparsity, or scales for the cache
        return FLOATS
    # The library prefers a name to a regular expression, and that to a class.
    rules = (
        *left_alone(saved, "ignore"),
        *((Modules(names=targets.names), form) for targets, form in schemes),
        *((Modules(patterns=targets.patterns), form) for targets, form in schemes),
        *((Modules(roles=targets.roles), form) for targets, form in schemes),
    )
    return Mixed(name=_NAME, rules=rules)


def _format(group: Options, saved: Options) -> WeightFormat:
    if not (values := group.get("weights", dict, {})):
        return FLOATS
    packing = group if group.raw("format") else saved
    if packing.get("format", str) not in _PACKINGS:
        packing.refuse("format", f"that packing is not served. {UNQUANTIZED}")
    weights = Options(values, f"`weights` in {group.where}")
    if weights.get("strategy", str, "tensor") not in _STRATEGIES:
        weights.refuse("strategy", f"the choices are {', '.join(_STRATEGIES)}")
    bits, symmetric = weights.get("num_bits", int, 8), weights.get("symmetric", bool, True)
    size = read_group_size(weights, "group_size")
    block = read_block(weights, "block_structure") or ((1, size) if size else None)
    kind = weights.get("type", str, "int").lower()
    if kind == "int" and bits in PLANES:
        rows, columns = block or (1, None)
        return CompressedIntegers(
            name=f"int{bits}",
            layout=integer_layout(bits, columns, symmetric, "bfloat16"),
            reordered=weights.raw("actorder") in (True, "group", "dynamic"),
            block_rows=rows,
        )
    match kind, bits, block if symmetric else "asymmetric":
        case "float", 8, (1, 32) if packing.raw("format") == "mxfp8-quantized":
            return MXFP8
        case "float", 8, tuple() | None:
            return fp8(block)
        case "float", 4, (1, 16):
            return nvfp4(".weight_packed", ".weight_global_scale", divides=True)
        case "float", 4, (1, 32):
            return mxfp4(".weight_packed")
    scheme = f"{'' if symmetric else 'asymmetric '}{kind} weights of {bits} bits"
    scheme += f" in groups of {size}" if size else ""
    raise SetupError(f"{group.where} has {scheme}, which are not served. {UNQUANTIZED}.")
