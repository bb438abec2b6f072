"""A mixture saved with all its experts in two tensors. Their biases, and their scales if they are
quantised, are stacked the same way."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from torch import Tensor

from shardline_checkpoint.blocks.base import BlockSpec
from shardline_checkpoint.blocks.mixture import Fused, MixtureSpec
from shardline_checkpoint.families.spec import DecoderSpec, Sublayer
from shardline_shards.weights.tensors import CheckpointTensors

# As transformers holds most families, whatever names they were first published under.
FUSED_UP, FUSED_DOWN = "gate_up_proj", "down_proj"
_FUSED = re.compile(rf"((?:.*\.)?experts)\.({FUSED_UP}|{FUSED_DOWN})([._].*)?")
_WHOLE_ENDINGS = ("weight", "input", "activation", "bias")  # any other continues `weight`
_ALWAYS_BY_ROWS = ("_blocks", "_scales")  # MXFP4, even where floats are transposed
_NUMBERED = re.compile(r"\.experts\.\d")


def name_in_expert(name: str, expert: int = 0) -> str:
    """What a fused tensor would be called in an expert that was a module of its own."""
    if not (match := _FUSED.fullmatch(name)):
        return name
    experts, matrix, ending = match.groups("")
    return f"{experts}.{expert}.{matrix}.{_in_module(ending)}"


def is_fused(name: str) -> bool:
    return _FUSED.fullmatch(name) is not None


def divide_fused(tensors: CheckpointTensors, name: str, count: int) -> None:
    """Give each expert its part of a fused tensor, under the name that `name_in_expert` gives."""
    _divide(tensors, name, [[name_in_expert(name, i)] for i in range(count)])


def separate_experts(tensors: CheckpointTensors, spec: DecoderSpec) -> DecoderSpec:
    """The spec, with the names under which each expert's matrices are now found."""
    names = [name for name in tensors if not _NUMBERED.search(name)]

    def separate(block: MixtureSpec, prefix: str) -> MixtureSpec:
        for fused in block.fused:
            ups, downs = (_endings(names, prefix + stem) for stem in (fused.up, fused.down))
            if ups and downs:
                return _separate(tensors, block, prefix, fused, ups, downs)
        return block

    layers = tuple(
        _with_mixtures(layer, partial(separate, prefix=spec.names.layer(i)))
        for i, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=layers)


def _with_mixtures(holder: Any, change: Callable[[MixtureSpec], MixtureSpec]) -> Any:
    """A mixture may lie inside another block."""
    if isinstance(holder, MixtureSpec):
        return change(holder)
    if isinstance(holder, tuple):
        return tuple(_with_mixtures(each, change) for each in holder)
    if not isinstance(holder, Sublayer | BlockSpec):
        return holder
    parts = {name: _with_mixtures(part, change) for name, part in vars(holder).items()}
    return replace(cast(Any, holder), **parts)


def _endings(names: Iterable[str], stem: str) -> list[str]:
    found = (name.removeprefix(stem) for name in names if name.startswith(stem))
    return [ending for ending in found if ending[:1] in ("", ".", "_")]


def _separate(
    tensors: CheckpointTensors,
    block: MixtureSpec,
    prefix: str,
    fused: Fused,
    ups: list[str],
    downs: list[str],
) -> MixtureSpec:
    """Halves stay one matrix, since a block of weights that share a scale may lie across both."""
    expert = block.expert
    if len(expert.up) == 2 and not fused.interleaved:
        both = f"{expert.down.rpartition('.')[0]}.{FUSED_UP}"
        expert = replace(expert, up=(both, both))
    for stem, endings, matrices in ((fused.up, ups, expert.up), (fused.down, downs, [expert.down])):
        for ending in endings:
            own = [f"{prefix}{matrix}.{_in_module(ending)}" for matrix in dict.fromkeys(matrices)]
            parts = [[name.format(i) for name in own] for i in range(block.routing.count)]
            transposed = fused.transposed and ending not in _ALWAYS_BY_ROWS
            _divide(tensors, prefix + stem + ending, parts, transposed)
    return replace(block, expert=expert, router=fused.router or block.router)


def _in_module(ending: str) -> str:
    whole = ending.startswith(".") or ending[1:].startswith(_WHOLE_ENDINGS)
    return ending[1:] if whole else f"weight{ending}"


def _divide(
    tensors: CheckpointTensors, name: str, parts: list[list[str]], transposed: bool = False
) -> None:
    """`parts` has each expert's names, which take its rows in turn. One value alone is all's."""
    shape = tensors.view(name).shape
    shared = shape.numel() == 1

    def take(expert: int, turn: int, whole: Tensor) -> Tensor:
        own = whole if shared else whole[expert]
        if own.numel() == 1:
            return own
        return (own.T if transposed and own.ndim == 2 else own)[turn :: len(parts[expert])]

    views = {
        part: partial(take, expert, turn)
        for expert, names in enumerate(parts)
        for turn, part in enumerate(names)
    }
    tensors.divide(name, () if shared else (len(parts), *shape[1:]), views)
