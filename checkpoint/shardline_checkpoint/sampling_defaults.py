"""The sampling that a checkpoint's author recommends, in generation_config.json."""

from collections.abc import Mapping
from pathlib import Path

from shardline_checkpoint.options import Options, read_json

_FILE = "generation_config.json"
_RANGES: Mapping[str, tuple[float, float]] = {
    "temperature": (0, 100),
    "top_k": (-1, 2**31),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical_p": (1e-6, 1),
    "repetition_penalty": (0.01, 100),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}


def read_sampling_defaults(folder: Path) -> dict[str, float]:
    """Under the names that requests use. `do_sample` is there only if it is false."""
    if not (folder / _FILE).exists():
        return {}
    options = Options(read_json(folder / _FILE), _FILE)
    defaults: dict[str, float] = {"do_sample": False} if options.raw("do_sample") is False else {}
    for name, (least, most) in _RANGES.items():
        if (value := options.raw(name)) is None:
            continue
        whole = name == "top_k"
        if type(value) not in (int, float) or not least <= value <= most or (whole and value % 1):
            options.refuse(
                name,
                f"it must be a {'whole ' * whole}number from {least} to {most}. "
                "Correct it, or give --ignore-generation-config",
            )
        defaults[name] = int(value) if whole else float(value)
    return defaults
