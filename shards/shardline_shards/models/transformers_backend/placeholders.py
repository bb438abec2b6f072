"""Lets transformers build a model whose checkpoint is quantised, without reading the format.

It is handed a placeholder that takes no memory for each matrix. The loader then reads the matrix
from the checkpoint, as it does for a native model.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from shardline_checkpoint.formats.base import WeightFormat
from shardline_shards.models.transformers_backend.attention import Unsupported
from shardline_shards.models.transformers_backend.plan import has_plain_experts, linear_shape
from shardline_shards.weights.experts import name_in_expert
from shardline_shards.weights.tensors import CheckpointTensors

_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_FUSED = re.compile(r"\.\d+(\.(gate_up|down)_proj)$")
_SMALL = 1 << 20  # bytes; each tensor that stays mapped holds a file open


@dataclass
class Placeholders:
    # For each parameter, the saved matrices that it stacks. `{}` stands for an expert's number.
    matrices: dict[str, list[str]] = field(default_factory=dict)
    withheld: dict[str, Callable[[], Tensor]] = field(default_factory=dict)  # their tensors

    def unread(self, tensors: CheckpointTensors) -> set[str]:
        """Those of the withheld tensors, and of their parts, that the loader has not read."""
        parts = {name_in_expert(name): source for name, source in self.withheld.items()}
        return set(CheckpointTensors(self.withheld | parts)).intersection(tensors.unused())


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def with_placeholders(
    skeleton: Any, saved: Mapping[str, Callable[[], Tensor]], form: WeightFormat
) -> tuple[dict[str, Tensor], Placeholders]:
    """The state to load into a model like `skeleton`, and what its placeholders stand for."""
    shapes, rename = skeleton.state_dict(), _Renamer(skeleton)
    markers = tuple(marker for member in form.members for marker in member.markers)
    vocabulary = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
    parts: dict[str, dict[int, str]] = {}
    taken = set()
    for name in saved:
        own = name_in_expert(name)
        if not (ending := next((e for e in (*markers, ".weight") if own.endswith(e)), None)):
            continue
        matrix = own.removesuffix(ending)
        target, place = rename(f"{matrix}.weight" if own == name else _FUSED.sub(r"\1", matrix))
        if target not in shapes:
            continue
        module = skeleton.get_submodule(target.rpartition(".")[0])
        if module in vocabulary and ending not in markers:  # transformers sees to any tie
            continue
        table = type(module) is torch.nn.Embedding and module in vocabulary
        if has_plain_experts(module):
            parts.setdefault(target, {})[place or 0] = _EXPERT.sub("{}", matrix)
        elif place is None and (table or linear_shape(module)):
            parts[target] = {0: matrix}
        elif ending in markers:
            raise Unsupported(f"{name} is quantised, and its {type(module).__name__} needs floats")
        else:
            continue
        taken.add(matrix)

    state = {}
    found = Placeholders({name: [own[i] for i in sorted(own)] for name, own in parts.items()})
    for name, source in saved.items():
        own = name_in_expert(name)
        needed = rename(name)[0] in shapes
        withheld = any(own[:end] in taken for end, letter in enumerate(own) if letter == ".")
        if withheld:
            found.withheld[name] = source
        if needed and (not withheld or name.endswith(".bias")):
            tensor = source()
            state[name] = tensor.clone() if tensor.nbytes < _SMALL else tensor
        elif not withheld:
            state[name] = torch.empty(0)  # transformers says whether it is a leftover
    # In any other type than the model is loaded in, transformers would make them whole.
    zero = torch.zeros((), dtype=CheckpointTensors.of(state).float_type())
    return state | {name: zero.expand_as(shapes[name]) for name in parts}, found


class _Renamer:
    def __init__(self, skeleton: Any) -> None:
        steps = get_model_conversion_mapping(skeleton)
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]
        self._prefix, self._shapes = skeleton.base_model_prefix, skeleton.state_dict()

    def __call__(self, name: str) -> tuple[str, int | None]:
        """The parameter that a saved tensor goes to, and its place if several make that up."""
        target, pattern = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self._shapes
        )
        if target not in self._shapes and name in self._shapes:
            return name, None
        sources = (step.source_patterns for step in self._converters)
        return target, next((each.index(pattern) for each in sources if pattern in each), None)
