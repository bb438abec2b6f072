"""A mixture saved as transformers holds it in memory, with all its experts in two tensors. Their
scales, if they are quantised, are stacked the same way."""

import re
from dataclasses import replace

from shardline_checkpoint.blocks.mixture import MixtureSpec
from shardline_checkpoint.families.spec import DecoderSpec, Sublayer
from shardline_shards.weights.tensors import CheckpointTensors, Index

# The same in every family, whatever names it was first published under.
FUSED_UP, FUSED_DOWN = "gate_up_proj", "down_proj"
_FUSED = re.compile(rf"((?:.*\.)?experts)\.({FUSED_UP}|{FUSED_DOWN})([._].*)?")
_WHOLE_ENDINGS = ("weight", "input", "activation", "bias")  # any other continues `weight`


def name_in_expert(name: str, expert: int = 0) -> str:
    """What a fused tensor would be called in an expert that was a module of its own."""
    if not (match := _FUSED.fullmatch(name)):
        return name
    experts, matrix, ending = match.groups("")
    whole = ending.startswith(".") or ending[1:].startswith(_WHOLE_ENDINGS)
    return f"{experts}.{expert}.{matrix}.{ending[1:] if whole else 'weight' + ending}"


def is_fused(name: str) -> bool:
    return _FUSED.fullmatch(name) is not None


def divide_fused(tensors: CheckpointTensors, name: str, count: int) -> None:
    """Give each expert its part of a fused tensor. One value alone is every expert's."""
    shape = tensors.view(name).shape
    shared = shape.numel() == 1
    parts: dict[str, Index] = {
        name_in_expert(name, i): () if shared else (i,) for i in range(count)
    }
    tensors.divide(name, () if shared else (count, *shape[1:]), parts)


def separate_experts(tensors: CheckpointTensors, spec: DecoderSpec) -> DecoderSpec:
    """The spec, with the names under which each expert's matrices are now found."""
    fused = list(filter(is_fused, tensors))

    def separate(sublayer: Sublayer, prefix: str) -> Sublayer:
        block, own = sublayer.block, [name for name in fused if name.startswith(prefix)]
        if not (isinstance(block, MixtureSpec) and own):
            return sublayer
        for name in own:
            divide_fused(tensors, name, block.count)
        up, down = (f"mlp.experts.{{}}.{matrix}" for matrix in (FUSED_UP, FUSED_DOWN))
        expert = replace(block.expert, up=(up, up), down=down)
        return replace(sublayer, block=replace(block, router="mlp.gate", expert=expert))

    layers = tuple(
        tuple(separate(sublayer, f"{spec.names.layers}.{i}.") for sublayer in layer)
        for i, layer in enumerate(spec.layers)
    )
    return replace(spec, layers=layers)
