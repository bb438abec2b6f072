"""Reads the recurrent layers, and says where each family keeps their inputs."""

from dataclasses import replace
from itertools import accumulate
from math import inf
from typing import Any

from shardline_checkpoint.blocks.recurrence import Place, RecurrenceSpec
from shardline_checkpoint.options import Options

LINEAR = "linear_attention"


def delta_net(options: Options, by_group: bool) -> RecurrenceSpec:
    """If `by_group`, each group of heads has all its inputs together, in two matrices."""
    heads, groups = _heads(options, "linear_num_value_heads", "linear_num_key_heads")
    key, value = (options.get(f"linear_{part}_head_dim", int) for part in ("key", "value"))
    _check_silu(options, "hidden_act")
    keys, values, each = groups * key, heads * value, heads // groups
    channels = (0, keys, 2 * keys)
    if by_group:
        run = 2 * (key + each * value)
        wide = (2 * key + each * value, 0, key, 2 * key)
        inputs = [Place("in_proj_qkvz", groups * run, first, run) for first in wide]
        inputs += (Place("in_proj_ba", 2 * heads, first, 2 * each) for first in (each, 0))
    else:
        inputs = [Place("in_proj_z", values, 0)]
        inputs += (Place("in_proj_qkv", 2 * keys + values, first) for first in channels)
        inputs += (Place("in_proj_a", heads, 0), Place("in_proj_b", heads, 0))
    return RecurrenceSpec(
        module="linear_attn",
        delta_rule=True,
        heads=heads,
        groups=groups,
        key_size=key,
        value_size=value,
        taps=options.get("linear_conv_kernel_dim", int),
        inputs=tuple(inputs),
        channels=channels,
    )


def mamba(
    options: Options,
    module: str,
    heads: str,
    groups: str,
    key_size: int,
    value_size: int,
    taps: int,
    activation: str,
    **changes: Any,
) -> RecurrenceSpec:
    """`heads`, `groups` and `activation` are the names of options."""
    head_count, group_count = _heads(options, heads, groups)
    _check_silu(options, activation)
    width, shared = head_count * value_size, group_count * key_size
    z, x, b, c, steps, total = accumulate((width, width, shared, shared, head_count), initial=0)
    spec = RecurrenceSpec(
        module=module,
        delta_rule=False,
        heads=head_count,
        groups=group_count,
        key_size=key_size,
        value_size=value_size,
        taps=taps,
        inputs=tuple(Place("in_proj", total, first) for first in (z, c, b, x, steps)),
        channels=(c - x, b - x, 0),
        step_limits=_step_limits(options),
    )
    return replace(spec, **changes)


def _heads(options: Options, heads: str, groups: str) -> tuple[int, int]:
    counts = options.get(heads, int), options.get(groups, int)
    if counts[0] % counts[1]:
        options.refuse(groups, f"that does not divide the {counts[0]} heads")
    return counts


def _check_silu(options: Options, key: str) -> None:
    if options.get(key, str, "silu") not in ("silu", "swish"):
        options.refuse(key, "a recurrent layer has only silu")


def _step_limits(options: Options) -> tuple[float, float]:
    limits = options.get("time_step_limit", list, [0.0, inf])
    try:  # transformers writes infinity as {"__float__": "Infinity"}
        least, most = (float(x["__float__"] if isinstance(x, dict) else x) for x in limits)
    except (KeyError, TypeError, ValueError):
        options.refuse("time_step_limit", "it must be two numbers")
    return least, most
