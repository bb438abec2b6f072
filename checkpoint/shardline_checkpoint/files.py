"""Which of a checkpoint's files hold its weights."""

from collections.abc import Collection
from pathlib import Path

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.options import read_json

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_INDEX = ".index.json"


def weight_files(folder: Path, available: Collection[str]) -> list[str]:
    """The names of the weight files, given those of all the files. An index must be in `folder`."""
    for name in _WEIGHTS:
        if name in available:
            return [name]
        if name + _INDEX in available:
            return _indexed(folder / (name + _INDEX), available)
    raise SetupError(
        f"{folder} has no weights: expected {' or '.join(_WEIGHTS)}, or an index of them. "
        "--model-id must name a whole checkpoint in transformers' format, not GGUF or an adapter."
    )


def local_weight_files(folder: Path) -> list[Path]:
    available = {path.name for path in folder.iterdir() if path.is_file()}
    return [folder / name for name in weight_files(folder, available)]


def _indexed(index: Path, available: Collection[str]) -> list[str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise SetupError(f"{index} has no `weight_map`. Download it again.")
    names = sorted({str(name) for name in places.values()})
    if missing := [name for name in names if name not in available]:
        raise SetupError(
            f"{index} lists {len(names)} files, of which {len(missing)} are missing, "
            f"such as {missing[0]}. Download the checkpoint again."
        )
    return names
