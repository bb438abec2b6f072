"""A checkpoint's tensors by name. They are mapped, so only the slices that are used get read."""

import json
import os
import pickle
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from shardline_checkpoint.errors import SetupError, first_line
from shardline_checkpoint.files import local_weight_files, tensor_places
from shardline_checkpoint.gguf.names import SUFFIX
from shardline_shards.weights.mapping import mapped

# A checkpoint may have been saved from the bare decoder, or from a class around it.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|text_model|backbone)\.)+")
_IN_A_LAYER = re.compile(r"(\w+\.)?(layers|h|block)\.\d+\.")
# Old checkpoints saved tables and masks that follow from the config.
_COMPUTED = (".inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")

View = Callable[[Tensor], Tensor]


class CheckpointTensors:
    def __init__(self, sources: Mapping[str, Callable[[], Tensor]]) -> None:
        self._sources: dict[str, Callable[[], Tensor]] = {}
        for name, source in sources.items():
            other = self._sources.setdefault(_short_name(name), source)
            if other is not source and not torch.equal(other(), source()):
                raise mismatch(f"it has {name} twice, under two prefixes, and the two differ")
        self._used: set[str] = set()

    @classmethod
    def open(cls, folder: Path) -> "CheckpointTensors":
        return cls(saved_tensors(folder)[0])

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "CheckpointTensors":
        return cls(_held(tensors))

    def __contains__(self, name: str) -> bool:
        return _short_name(name) in self._sources

    def view(self, name: str, *shape: int) -> Tensor:
        """The tensor, still in its file: copy what is to be kept. A shape, if given, is checked."""
        name = _short_name(name)
        if name not in self._sources:
            raise mismatch(f"it has no tensor {name}")
        self._used.add(name)
        tensor = self._sources[name]()
        if shape and tensor.shape != shape:
            raise mismatch(f"{name} has shape {list(tensor.shape)} instead of {list(shape)}")
        return tensor

    def divide(self, name: str, shape: tuple[int, ...], parts: Mapping[str, View]) -> None:
        """Put parts of a tensor in its place, each under a name of its own."""
        self.view(name, *shape)
        whole = self._sources[_short_name(name)]
        for part, view in parts.items():
            self._sources[_short_name(part)] = partial(_part, whole, view)

    def float_type(self) -> torch.dtype:
        """The type in which most of the floats are stored."""
        sizes: Counter[torch.dtype] = Counter()
        for source in self._sources.values():
            if (tensor := source()).is_floating_point():
                sizes[tensor.dtype] += tensor.numel()
        return max(sizes, key=sizes.__getitem__, default=torch.float32)

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def unused(self) -> Iterator[str]:
        return (name for name in self._sources if name not in self._used)


def saved_tensors(folder: Path) -> tuple[dict[str, Callable[[], Tensor]], set[str]]:
    """The tensors under their saved names, and the names of which some file has a stale copy."""
    if (paths := local_weight_files(folder))[0].suffix == SUFFIX:
        from shardline_shards.weights.gguf_tensors import gguf_tensors  # and so the gguf package

        return dict(gguf_tensors(paths)), set()
    copies: dict[str, dict[str, Callable[[], Tensor]]] = {}  # by tensor, then by file
    for path in paths:
        for name, source in _read(path).items():
            copies.setdefault(name, {})[path.name] = source
    places, sources = tensor_places(folder), {}
    for name, files in copies.items():
        place = places.get(name, next(iter(files)) if len(files) == 1 else None)
        if place not in files:
            raise SetupError(
                f"The index in {folder} gives {name} to {place or 'no file'}, but it is in "
                f"{' and '.join(files)}. Take the index and the weights from the same revision."
            )
        sources[name] = files[place]
    return sources, {name for name, files in copies.items() if len(files) > 1}


def _read(path: Path) -> dict[str, Callable[[], Tensor]]:
    try:
        return _safetensors(path) if path.suffix == ".safetensors" else _pickled(path)
    except SetupError:
        raise
    except Exception as error:  # a damaged pickle can raise almost anything
        raise _unreadable(path, error) from None


def _short_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def refuse_leftovers(names: Iterable[str]) -> None:
    """A layer's tensor that was not loaded means a wrong model. Other heads and towers do not."""
    for name in sorted(names):
        if _IN_A_LAYER.match(_short_name(name)) and not name.endswith(_COMPUTED):
            raise mismatch(f"the config has no place for {name}")


def mismatch(how: str) -> SetupError:
    return SetupError(
        f"The checkpoint does not match its config.json: {how}. "
        "Take the config and the weights from the same revision of one model."
    )


def _unreadable(path: Path, error: Exception) -> SetupError:
    if not os.access(path, os.R_OK):
        return SetupError(f"This user may not read {path}. Change its permissions.")
    return SetupError(
        f"{path} is truncated or damaged ({first_line(error)}). "
        f"Delete {path.resolve()} and download it again."
    )


def _safetensors(path: Path) -> dict[str, Callable[[], Tensor]]:
    """The header is read once: a quantised mixture has tens of thousands of tensors in a file."""
    with safe_open(path, framework="pt") as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        examples = {entry["dtype"]: name for name, entry in header.items()}
        dtypes = {kind: checked.get_tensor(name).dtype for kind, name in examples.items()}
        base = file.tell()
    return {
        name: partial(
            mapped,
            path,
            range(*(base + offset for offset in entry["data_offsets"])),
            dtypes[entry["dtype"]],
            entry["shape"],
        )
        for name, entry in header.items()
    }


def _part(whole: Callable[[], Tensor], view: View) -> Tensor:
    return view(whole())


def _pickled(path: Path) -> dict[str, Callable[[], Tensor]]:
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        tensors = None
    if not isinstance(tensors, dict) or not all(isinstance(t, Tensor) for t in tensors.values()):
        raise SetupError(
            f"{path} is damaged, or holds more than tensors and could run code when loaded. "
            "Use a safetensors copy of the checkpoint."
        )
    return _held(tensors)


def _held(tensors: Mapping[str, Tensor]) -> dict[str, Callable[[], Tensor]]:
    return {name: tensor.detach for name, tensor in tensors.items()}
