"""Recurrent layers as the kernels are told of them, with every shape checked."""

from collections.abc import Sequence

from torch import Tensor

from shardline_shards import _kernels
from shardline_shards.backends.cpu.panels import checked
from shardline_shards.backends.recurrence import GatedNorm, Recurrence


def describe_layer(layer: Recurrence) -> _kernels.Recurrence:
    if layer.heads % layer.groups:
        raise ValueError(f"{layer.heads} heads do not make {layer.groups} equal groups")
    taps = len(layer.filter)
    return _kernels.Recurrence(
        layer.delta_rule,
        (layer.heads, layer.groups, layer.key_size, layer.value_size, taps),
        checked(layer.filter, taps, layer.channels),
        checked(layer.filter_bias, layer.channels),
        checked(layer.rate, layer.heads),
        checked(layer.step_bias, layer.heads),
        checked(layer.skip, layer.heads),
        layer.step_limits,
    )


def describe_states(pools: Sequence[Tensor], layer: Recurrence) -> _kernels.States:
    blocks, pairs = len(pools[0]), zip(pools, layer.state_shapes, strict=True)
    tails, heads = (checked(pool, blocks, *shape) for pool, shape in pairs)
    return _kernels.States(blocks, tails, heads)


def describe_norm(norm: GatedNorm, width: int, inputs: int) -> _kernels.GatedNorm:
    if width > inputs or width % min(width, norm.group_size) or not 0 <= norm.group < norm.groups:
        raise ValueError(f"a norm over groups of {norm.group_size} does not fit {width} columns")
    sizes = width, inputs, norm.group_size, norm.group, norm.groups
    return _kernels.GatedNorm(checked(norm.weight, width), norm.eps, norm.gate_first, sizes)
