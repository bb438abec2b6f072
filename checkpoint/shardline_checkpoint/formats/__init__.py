"""The weight formats, and which of them a checkpoint and --quantize ask for."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Literal

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp4,
    fp8,
    gguf,
    gptq,
    modelopt,
    rounded,
)
from shardline_checkpoint.formats.base import FLOATS, WeightFormat
from shardline_checkpoint.formats.packed import UNQUANTIZED
from shardline_checkpoint.options import Options, read_json

QuantizeHead = Literal["int4", "int8", "fp8"]
Quantize = Literal[
    QuantizeHead, "eetq", bitsandbytes.Name, "awq", "gptq", "compressed-tensors", "marlin", "exl2"
]
_ON_LOAD = (rounded.INT4, rounded.INT8, rounded.FP8, *bitsandbytes.FORMATS)
QUANTIZED: dict[str, WeightFormat] = {str(form.name): form for form in _ON_LOAD}
PACKAGES = tuple(sorted({name for form in QUANTIZED.values() for name in form.packages}))
# TGI's names for kernels, and the formats that those kernels run.
_KERNELS = {"eetq": ("int8",), "marlin": ("gptq", "awq", "compressed-tensors")}

_RECOGNIZERS: dict[str, Callable[[Options], WeightFormat | None]] = {  # by `quant_method`
    "auto-round": gptq.recognize_auto_round,
    "awq": awq.recognize,
    "bitsandbytes": bitsandbytes.recognize,
    "compressed-tensors": compressed_tensors.recognize,
    "fbgemm_fp8": fp8.recognize,
    "fp8": fp8.recognize,
    "gguf": gguf.recognize,
    "gptq": gptq.recognize,
    "modelopt": modelopt.recognize,
    "mxfp4": fp4.recognize,
}
# Files that describe a checkpoint whose config.json does not, and the method of each.
_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_ONLY = f"only these checkpoints load: {', '.join(_RECOGNIZERS)}. {UNQUANTIZED}"
# The endings of tensors that give a quantised checkpoint away.
_SIGNS = {
    **{str(form.name): form.markers for form in bitsandbytes.FORMATS},
    "awq or gptq": (".qweight",),
    "quantised, with scales": (".weight_scale", ".weight_scale_inv", ".weight_scales"),
}


def choose_format(
    folder: Path, options: Options, asked: Quantize | None, head: QuantizeHead | None
) -> WeightFormat:
    if asked == "exl2":
        raise SetupError(
            "--quantize exl2 is not supported, nor are EXL2 checkpoints. Use an AWQ or GPTQ "
            "checkpoint with no flag, or the unquantised one with --quantize int4."
        )
    form = _saved_format(folder, options)
    if form.name == "awq":
        awq.refuse_scaled_activations(options)
    if asked:
        form = _agree(form, asked) if form.saved else _on_load(asked)
    if head is None:
        return form
    if (saved_head := form.of("lm_head", "head")).saved:
        raise SetupError(f"The head is saved as {saved_head.name}. Leave out --quantize-head.")
    return replace(form, head=QUANTIZED[head])


def _saved_format(folder: Path, options: Options) -> WeightFormat:
    text = Options(options.get("text_config", dict, {}), "text_config in config.json")
    for holder in (options, text):
        if isinstance(mlx := holder.raw("quantization"), dict) and "bits" in mlx:
            holder.refuse("quantization", f"that is MLX's format, and {_ONLY}")
        for key in ("quantization_config", "compression_config"):
            if values := holder.get(key, dict, {}):
                # ModelOpt's checkpoints name no method. Nor do some of bitsandbytes' and GPTQ's.
                method = (
                    "modelopt" if values.keys() & {"quant_algo", "producer"} else "bitsandbytes"
                )
                form = _recognize(Options(values, f"{key} in {holder.where}"), method)
                if form is None and not values.get("quant_method"):
                    form = _format_in_a_file(folder)
                return form or holder.refuse(key, _ONLY)
    return _format_in_a_file(folder) or FLOATS


def _format_in_a_file(folder: Path) -> WeightFormat | None:
    for name, method in _FILES.items():
        if (folder / name).is_file():
            return _recognize(Options(read_json(folder / name), name), method)
    return None


def _recognize(saved: Options, default: str) -> WeightFormat | None:
    if (method := saved.get("quant_method", str, default).lower()) not in _RECOGNIZERS:
        saved.refuse("quant_method", _ONLY)
    form = _RECOGNIZERS[method](saved)
    return form and replace(form, saved=form.name is not None)


def _agree(form: WeightFormat, asked: Quantize) -> WeightFormat:
    """A flag that names what the checkpoint already is changes nothing."""
    names = {form.name, *(member.name for member in form.members)}
    if names.isdisjoint(_KERNELS.get(asked, [asked])):
        raise SetupError(
            f"The checkpoint is saved as {form.name}, so it cannot load as {asked}. "
            "Leave out --quantize, or use the unquantised checkpoint."
        )
    return form


def _on_load(asked: Quantize) -> WeightFormat:
    if (name := _KERNELS.get(asked, [asked])[0]) not in QUANTIZED:
        raise SetupError(
            f"--quantize {asked} is for a checkpoint that is saved so, and this one is not "
            "quantised. To quantise it as it loads, use --quantize int4, int8 or fp8."
        )
    return replace(QUANTIZED[name], name=asked)


def check_saved_format(tensors: Iterable[str], form: WeightFormat) -> None:
    """The memory plan and /info go by config.json, which a merge or a copy can leave stale."""
    names = list(tensors)
    expected = tuple(marker for member in form.members for marker in member.markers)
    if form.saved and any(name.endswith(expected) for name in names):
        return
    found = [kind for kind, ends in _SIGNS.items() if any(name.endswith(ends) for name in names)]
    if found or form.saved:
        raise SetupError(
            f"The weights are {' and '.join(found) or 'not quantised'}, but `quantization_config` "
            f"in config.json, or a file in its place ({', '.join(_FILES)}), "
            f"{f'says {form.name}' if form.saved else 'is missing'}. "
            f"{'Restore' if found else 'Remove'} it."
        )
