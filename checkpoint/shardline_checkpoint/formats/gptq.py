"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound save it."""

from dataclasses import dataclass
from typing import Literal

from shardline_checkpoint.formats.base import FLOATS, WeightFormat
from shardline_checkpoint.formats.integers import Integers, integer_layout
from shardline_checkpoint.formats.mixed import LAYERS, Mixed, Modules, Rule, left_alone
from shardline_checkpoint.formats.packed import UNQUANTIZED, read_group_size
from shardline_checkpoint.options import Options

_BITS = (2, 3, 4, 8)
_OTHER_PACKING = f"only the packings gptq and gptq_v2, in int32, are served. {UNQUANTIZED}"


@dataclass(frozen=True, kw_only=True)
class Gptq(Integers):
    name: str = "gptq"
    markers: tuple[str, ...] = (".qweight",)
    # gptq_v2 saves zero points as they are. The first convention takes 1 from each, and GPTQModel
    # does that to whole words, so that a zero point of 0 borrows from its neighbour.
    less_one: Literal["each", "by word"] | None


def recognize(saved: Options) -> WeightFormat:
    form = _format(saved)
    rules = list(left_alone(saved, "modules_to_not_convert"))
    for pattern, changes in saved.get("dynamic", dict, {}).items():
        rules.append(_override(saved, pattern, changes))
    if saved.get("lm_head", bool, False):
        rules.append((Modules(roles=("head",)), form))
    key = "modules_in_block_to_quantize"
    listed = [n for ns in saved.get(key, list, []) for n in (ns if isinstance(ns, list) else [ns])]
    rules.append((Modules.read(saved, key, listed) if listed else LAYERS, form))
    return Mixed(name="gptq", rules=tuple(rules))


def recognize_auto_round(saved: Options) -> WeightFormat:
    """Under its own name, AutoRound packs `auto_round:auto_gptq` as it packs `gptq`."""
    if saved.raw("packing_format") != "auto_round:auto_gptq":
        reason = "of AutoRound's packings only auto_round:auto_gptq is served"
        saved.refuse("packing_format", f"{reason}. {UNQUANTIZED}")
    for key, plain in (("data_type", "int"), ("act_bits", 16), ("rotation_config", None)):
        if (saved.raw(key) or plain) != plain:
            saved.refuse(key, f"AutoRound with that is not served. {UNQUANTIZED}")
    apart = saved.get("extra_config", dict, {})
    if not all(isinstance(own, dict) and own.get("bits") in (16, 32) for own in apart.values()):
        saved.refuse("extra_config", f"it may only leave modules in floats. {UNQUANTIZED}")
    floats = [f"re:{name}" if "*" in name else name for name in apart]
    return recognize(Options({**saved.values, "modules_to_not_convert": floats}, saved.where))


def _override(saved: Options, pattern: str, changes: object) -> Rule:
    """GPTQModel's `dynamic`: `-:` leaves the matching modules alone, and `+:` changes options."""
    bare = pattern.removeprefix("-:").removeprefix("+:")
    modules = Modules.read(saved, "dynamic", [f"re:{bare}"])
    if pattern.startswith("-:"):
        return modules, FLOATS
    if not isinstance(changes, dict):
        saved.refuse("dynamic", f"{pattern} must map to options")
    if changes.get("bits") in (16, 32):  # AutoRound's way to leave them alone
        return modules, FLOATS
    return modules, _format(Options({**saved.values, **changes}, f"`dynamic` in {saved.where}"))


def _format(saved: Options) -> Gptq:
    key = "checkpoint_format" if saved.raw("checkpoint_format") else "format"
    if (packing := saved.get(key, str, "gptq").lower()) not in ("gptq", "gptq_v2"):
        saved.refuse(key, _OTHER_PACKING)
    if saved.get("pack_dtype", str, "int32") != "int32":
        saved.refuse("pack_dtype", _OTHER_PACKING)
    if saved.raw("is_marlin_format"):
        saved.refuse("is_marlin_format", _OTHER_PACKING)
    for key in ("adapter", "rotation"):
        if saved.raw(key):
            saved.refuse(key, f"GPTQ with that is not served. {UNQUANTIZED}")
    if (bits := saved.get("bits", int)) not in _BITS:
        saved.refuse("bits", f"GPTQ is served in 2, 3, 4 and 8 bits. {UNQUANTIZED}")
    size, symmetric = read_group_size(saved, "group_size", 128), saved.get("sym", bool, True)
    by_word = "gptqmodel" in str(saved.get("meta", dict, {}).get("quantizer")).lower()
    return Gptq(
        layout=integer_layout(bits, size, symmetric, "float16"),
        reordered=saved.get("desc_act", bool, False) and not saved.raw("static_groups"),
        less_one=None if packing == "gptq_v2" else "by word" if by_word else "each",
    )
