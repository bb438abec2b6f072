"""An adapter's folder, checked against a model."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from shardline_checkpoint.adapters.adapter import Module, Span
from shardline_checkpoint.adapters.peft_config import CONFIG, PeftConfig
from shardline_checkpoint.adapters.targets import HEAD, Targets
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import refuse_pointer
from shardline_checkpoint.fingerprint import Stamp

WEIGHTS = "adapter_model.safetensors"
MOST_BYTES = 2**31 - 2**24  # it travels to the shards in one message

_TYPES = {"F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)}
_HALF = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_WRAPPERS = re.compile(r"^((base_model|model|transformer|language_model|backbone)\.)+")
_TOWER = re.compile(r"(vision_\w+|visual|audio_tower|multi_modal_projector)\.")  # sees no text
_FROZEN_HEAD = f"{HEAD}.base_layer."  # peft saves the base's own head beside an adapter on it


def largest_rank(folder: Path, targets: Targets, most_rank: int | None) -> int:
    """Raises SetupError for any fault that shows without reading the weights."""
    with open_weights(folder) as file:
        return max(module.rank for module in checked_modules(folder, file, targets, most_rank))


@contextmanager
def open_weights(folder: Path) -> Iterator[BinaryIO]:
    path = folder / WEIGHTS
    try:
        file = path.open("rb") if path.is_file() else None
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    if file is None:
        PeftConfig(folder)  # a folder that is no adapter at all has the better message
        raise SetupError(f"{folder} has no {WEIGHTS}. If it has a .bin, have peft save it again.")
    with file:
        refuse_pointer(path)
        before = Stamp.of(file.fileno())
        yield file
        if Stamp.of(file.fileno()).was_written_since(before):
            raise SetupError(f"{path} was overwritten while it was being read.")


def checked_modules(
    folder: Path, file: BinaryIO, targets: Targets, most_rank: int | None
) -> list[Module]:
    config, tensors = PeftConfig(folder), _header(file)
    halves: dict[str, dict[str, str]] = {}
    for key in sorted(tensors):
        name = _WRAPPERS.sub("", key)
        if _TOWER.match(name) or name.startswith(_FROZEN_HEAD):
            continue
        if not (match := _HALF.fullmatch(key)):
            raise SetupError(f"{WEIGHTS} has {key}: only LoRA on linear layers is supported.")
        halves.setdefault(match[1], {})[match[2]] = key
    modules = []
    for path, keys in halves.items():
        name, rank = _WRAPPERS.sub("", path), config.rank(path)
        if name not in targets:
            raise SetupError(
                f"It adapts {path}. This model has no such linear layer, or has it as a router "
                "or an expert, which take no adapters."
            )
        if len(keys) < 2:
            raise SetupError(f"{WEIGHTS} has only one of lora_A and lora_B for {path}.")
        if most_rank is not None and rank > most_rank:
            raise SetupError(f"Its rank is {rank} in {path}, and --max-lora-rank is {most_rank}.")
        outputs, inputs = targets[name]
        a = _span(keys["A"], tensors, [rank, inputs])
        b = _span(keys["B"], tensors, [outputs, rank])
        modules.append(Module(name, rank, config.scale(path), a, b))
    if not modules:
        raise SetupError(f"{WEIGHTS} adapts none of this model's layers.")
    if sum(span.end - span.start for each in modules for span in (each.a, each.b)) > MOST_BYTES:
        raise SetupError("Its weights take over 2 GB. Save them in 16 bits, or merge them.")
    return modules


_Tensors = dict[str, tuple[str, Any, int, int]]  # type, shape, and place in the file


def _header(file: BinaryIO) -> _Tensors:
    size, length = Stamp.of(file.fileno()).size, int.from_bytes(file.read(8), "little")
    try:
        entries = json.loads(file.read(min(length, size, 100 << 20)))
        entries.pop("__metadata__", None)
        tensors = {}
        for key, entry in entries.items():
            start, end = (8 + length + int(offset) for offset in entry["data_offsets"])
            tensors[key] = str(entry["dtype"]), entry["shape"], start, end
        if all(0 <= start <= end <= size for *_, start, end in tensors.values()):
            return tensors
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        pass
    raise SetupError(f"{WEIGHTS} is cut short or damaged. Save or download it again.")


def _span(key: str, tensors: _Tensors, shape: list[int]) -> Span:
    stored, found, start, end = tensors[key]
    if stored not in _TYPES:
        raise SetupError(f"{key} is {stored}, and must be one of {', '.join(_TYPES)}.")
    dtype, item = _TYPES[stored]
    if found != shape or end - start != math.prod(shape) * item:
        raise SetupError(
            f"{key} has shape {found}, where this model and {CONFIG} make it {shape}. "
            "It may belong to another base model."
        )
    return Span(dtype, start, end)
