"""NVIDIA's Model Optimizer, which describes a checkpoint in config.json or hf_quant_config.json."""

from collections import defaultdict

from shardline_checkpoint.formats.base import FLOATS, WeightFormat
from shardline_checkpoint.formats.fp4 import mxfp4, nvfp4
from shardline_checkpoint.formats.fp8 import MXFP8, fp8
from shardline_checkpoint.formats.mixed import LINEAR, Mixed, Modules, left_alone
from shardline_checkpoint.formats.packed import UNQUANTIZED
from shardline_checkpoint.options import Options

# Algorithms that differ only in their activations have the same weights.
_ALGORITHMS: dict[str, WeightFormat] = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), fp8()),
    "FP8_PB_WO": fp8((128, 128)),
    "MXFP8": MXFP8,
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), nvfp4(".weight", ".weight_scale_2", divides=False)),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), mxfp4(".weight")),
}


def recognize(saved: Options) -> WeightFormat:
    if nested := saved.get("quantization", dict, {}):
        saved = Options(nested, saved.where)
    if saved.raw("quant_algo") is None:  # only the cache was calibrated
        return FLOATS
    ignored = left_alone(saved, "exclude_modules", "ignore")
    if saved.raw("quant_algo") != "MIXED_PRECISION":
        return Mixed(name="modelopt", rules=(*ignored, (LINEAR, _format(saved))))
    names = defaultdict(list)
    for name, values in saved.get("quantized_layers", dict).items():
        if not isinstance(values, dict):
            saved.refuse("quantized_layers", f"{name} must map to options")
        names[_format(Options(values, f"{name} in {saved.where}"))].append(name)
    rules = ((Modules.read(saved, "quantized_layers", names[form]), form) for form in names)
    return Mixed(name="modelopt", rules=(*ignored, *rules))


def _format(saved: Options) -> WeightFormat:
    if (algorithm := saved.get("quant_algo", str).upper()) not in _ALGORITHMS:
        saved.refuse("quant_algo", f"only {', '.join(_ALGORITHMS)} are served. {UNQUANTIZED}")
    return _ALGORITHMS[algorithm]
