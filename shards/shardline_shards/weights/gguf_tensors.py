"""A GGUF model's tensors, under the names that its family has for them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats.gguf import FLOAT_TYPES, marker
from shardline_checkpoint.gguf.header import Source, Stored
from shardline_checkpoint.gguf.model import GgufModel
from shardline_checkpoint.options import Options
from shardline_shards.weights.interleaving import in_halves
from shardline_shards.weights.mapping import mapped


def gguf_tensors(paths: Sequence[Path]) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """A matrix stays as it is stored: floats, or uint8 [rows, the bytes of a row's blocks]."""
    model = GgufModel([Source.on_disk(path) for path in paths])
    if Options.read(paths[0].parent).raw("quantization_config")["header_sha256"] != model.digest:
        raise SetupError(
            f"{paths[0].name} has changed since the server read its config and its tokenizer."
        )
    for part, name, renamed, stored in model.weights():
        if len(stored.shape) == 1:
            head_size = model.head_size if model.architecture.interleaves(name) else None
            offset = model.architecture.norm_offset if name.endswith("norm.weight") else 0.0
            yield renamed, partial(_vector, paths[part], stored, head_size, offset)
            continue
        renamed = renamed.removesuffix(".weight") + marker(stored.type)
        count = stored.shape[0] if len(stored.shape) == 3 else 1  # of experts
        size = len(stored.span) // count
        for i in range(count):
            matrix = Stored(stored.type, stored.shape[-2:], stored.span[i * size : (i + 1) * size])
            yield renamed.format(i), partial(_view, paths[part], matrix)


def _view(path: Path, stored: Stored) -> Tensor:
    dtype = getattr(torch, FLOAT_TYPES.get(stored.type, "uint8"))
    return mapped(path, stored.span, dtype, [*stored.shape[:-1], -1])


def _vector(path: Path, stored: Stored, head_size: int | None, offset: float) -> Tensor:
    vector = _view(path, stored).float() - offset
    return in_halves(vector, head_size) if head_size else vector
