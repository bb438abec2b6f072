"""Which of a checkpoint's files are served: its weights, and the small files around them."""

import os
import re
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.options import read_json

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
_AUTO_GPTQ = re.compile(r"gptq_model-\d+bit--?\d+g\.(safetensors|bin)")  # its bits and group size
INDEX = ".index.json"
GGUF_INDEX = "model.gguf" + INDEX  # in the folder that is written for a GGUF model
_ADAPTER = "adapter_config.json"  # transformers would act on it, where peft is installed
_SMALL_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
_LFS_POINTER = b"version https://git-lfs"
_TEMPLATES = "additional_chat_templates"
# The pooling and the head of a sentence-transformers checkpoint.
MODULE_FILE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")


def is_small(name: str) -> bool:
    """Whether a file is a config, a tokenizer or code. `name` is its path in the checkpoint."""
    if MODULE_FILE.fullmatch(name):
        return name.endswith(".json")
    place = name.rpartition("/")[0]
    return name.endswith(_SMALL_SUFFIXES) and place in ("", _TEMPLATES) and name != _ADAPTER


def has_weights(available: Collection[str]) -> bool:
    """Whether `weight_files` has anything to go by."""
    names = (GGUF_INDEX, *_WEIGHTS, *(name + INDEX for name in _WEIGHTS))
    return any(name in names or _AUTO_GPTQ.fullmatch(name) for name in available)


def weight_files(folder: Path, available: Collection[str]) -> list[str]:
    """The names of the weight files, given those of all the files. An index must be in `folder`.

    Saving a model over another of a different size leaves both a single file and an index. The
    old index has lost its files by then, while an old single file is untouched.
    """
    if GGUF_INDEX in available:
        return _indexed(folder / GGUF_INDEX, available)
    for name in _WEIGHTS:
        if name + INDEX in available:
            try:
                return _indexed(folder / (name + INDEX), available)
            except SetupError:
                if name not in available:
                    raise
        if name in available:
            return [name]
    if found := sorted(filter(_AUTO_GPTQ.fullmatch, available)):
        if len({Path(name).stem for name in found}) > 1:
            raise SetupError(
                f"{folder} has several models: {', '.join(found)}. "
                "Give --model-id a folder with only the one that its config describes."
            )
        return found[-1:]  # safetensors, if there are both kinds
    hint = "--model-id must name a whole checkpoint in transformers' format, or in GGUF"
    if _ADAPTER in available:
        hint = "It is an adapter: merge it into its base model with peft's merge_and_unload"
    raise SetupError(
        f"{folder} has no weights: expected {' or '.join(_WEIGHTS)}, or an index of them. {hint}."
    )


def local_names(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.is_file()}


def local_weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in weight_files(folder, local_names(folder))]


def refuse_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise SetupError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.")


def tensor_places(folder: Path) -> dict[str, str]:
    """Each tensor's file, as the index in force has it. Empty if there is none."""
    files = {path.name for path in local_weight_files(folder)}
    for name in _WEIGHTS:
        index = folder / (name + INDEX)
        if files != {name} and index.is_file():
            return places if set((places := _places(index)).values()) == files else {}
    return {}


def passed_over(available: Collection[str], weights: Collection[str]) -> list[str]:
    """Files that another program could take for the model, and that are not served."""
    others = [_ADAPTER]
    for name in _WEIGHTS:
        if name in available and name + INDEX in available:
            others.append(name + INDEX if name in weights else name)
            break
    return [name for name in others if name in available]


def private_folder(path: Path) -> Path:
    """Make a folder whose name others can foresee, in a place where they may write too."""
    try:
        path.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot make {path}: {error.strerror}. Set TMPDIR.") from None
    status = path.lstat()
    if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o077:
        raise SetupError(f"{path} is not private to this user. Remove it, or set TMPDIR.")
    return path


def _places(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise SetupError(f"{index} has no `weight_map`. Download it again.")
    return {tensor: str(name) for tensor, name in places.items()}


def _indexed(index: Path, available: Collection[str]) -> list[str]:
    names = sorted(set(_places(index).values()))
    if missing := [name for name in names if name not in available or "/" in name]:
        raise SetupError(
            f"{index} lists {len(names)} files, of which {len(missing)} are missing, "
            f"such as {missing[0]}. Download the checkpoint again."
        )
    return names


def from_home(path: str | Path) -> Path:
    """With a leading ~ expanded. `Path.expanduser` would raise for a user who does not exist."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
