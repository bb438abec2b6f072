"""The weight formats, and which of them a checkpoint and --quantize ask for."""

from collections.abc import Iterable
from dataclasses import replace

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats import bitsandbytes
from shardline_checkpoint.formats.base import FLOATS, WeightFormat
from shardline_checkpoint.options import Options

Quantize = bitsandbytes.Name
QUANTIZED: dict[str, WeightFormat] = {str(form.name): form for form in bitsandbytes.FORMATS}
PACKAGES = tuple(sorted({name for form in QUANTIZED.values() for name in form.packages}))
_RECOGNIZERS = {"bitsandbytes": bitsandbytes.recognize}  # by `quant_method`
_ONLY = (
    f"only {', '.join(_RECOGNIZERS)} checkpoints load. "
    "Use the unquantised checkpoint, with --quantize"
)


def choose_format(options: Options, asked: Quantize | None) -> WeightFormat:
    if not (values := options.get("quantization_config", dict, {})):
        return QUANTIZED[asked] if asked else FLOATS
    saved = Options(values, "quantization_config in config.json")
    method = saved.get("quant_method", str, "bitsandbytes")  # its first checkpoints name none
    if method not in _RECOGNIZERS:
        saved.refuse("quant_method", _ONLY)
    if (form := _RECOGNIZERS[method](saved)) is None:  # nor do MLX's
        options.refuse("quantization_config", _ONLY)
    if asked not in (None, form.name):
        raise SetupError(
            f"The checkpoint is saved as {form.name}, so it cannot load as {asked}. "
            "Leave out --quantize, or use the unquantised checkpoint."
        )
    return replace(form, saved=True)


def check_saved_format(tensors: Iterable[str], form: WeightFormat) -> None:
    """The memory plan and /info go by config.json, which a merge or a copy can leave stale."""
    found = [name for name, f in QUANTIZED.items() if any(t.endswith(f.markers) for t in tensors)]
    if found != ([form.name] if form.saved else []):
        raise SetupError(
            f"The weights are {' and '.join(found) or 'not quantised'}, but `quantization_config` "
            f"in config.json {f'says {form.name}' if form.saved else 'is missing'}. "
            f"{'Restore' if found else 'Remove'} that option."
        )
