"""The kernels of recurrent layers. They compute in float32.

A program owns some channels or columns of one sequence, and walks its tokens in order. So the one
that reads part of a state is the one that writes it, and a state may be updated in place.
"""

# Kernels are in Triton's language, where an annotation is a directive to the compiler.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_shards.backends.recurrence import LENGTH_EPS, GatedNorm, Recurrence
from shardline_shards.inputs.batch import Batch

_TOKENS_AT_ONCE, _CHANNELS_AT_ONCE = 8, 128  # in the convolution
_STATE_AT_ONCE = 4096  # values that a program keeps in its registers


def recur(
    x: Tensor, pools: Sequence[Tensor], batch: Batch, cache_group: int, layer: Recurrence
) -> Tensor:
    tails, states = pools
    places = batch.query_starts, batch.block_tables[cache_group], batch.cache_slots[cache_group]
    sequences, taps = len(batch.context_lengths), len(layer.filter)
    mixed = x.new_empty(len(x), layer.channels, dtype=torch.float32)
    padded_taps = triton.next_power_of_2(taps)
    # fmt: off
    _convolve[sequences, triton.cdiv(layer.channels, _CHANNELS_AT_ONCE)](
        x, mixed, tails, *places, layer.filter, layer.filter_bias,
        layer.inputs, layer.width, layer.channels, taps,
        padded_taps, max(_TOKENS_AT_ONCE, padded_taps), _CHANNELS_AT_ONCE,
    )
    out = x.new_empty(len(x), layer.width, dtype=torch.float32)
    keys = triton.next_power_of_2(layer.key_size)
    columns = min(triton.next_power_of_2(layer.value_size), max(_STATE_AT_ONCE // keys, 1))
    _scan[sequences, layer.heads, triton.cdiv(layer.value_size, columns)](
        x, mixed, out, states, *places, layer.rate, layer.step_bias, layer.skip,
        *map(float, layer.step_limits), LENGTH_EPS, layer.delta_rule,
        layer.inputs, layer.heads, layer.groups, layer.key_size, layer.value_size, keys, columns,
    )
    # fmt: on
    return out


def group_squares(y: Tensor, x: Tensor, norm: GatedNorm) -> Tensor:
    squares = y.new_zeros(len(y), norm.groups)
    _launch_norm(y, x, norm, squares, None)
    return squares


def gated_norm(y: Tensor, x: Tensor, norm: GatedNorm, squares: Tensor | None) -> Tensor:
    out = torch.empty_like(y, dtype=x.dtype)
    _launch_norm(y, x, norm, squares, out)
    return out


def _launch_norm(
    y: Tensor, x: Tensor, norm: GatedNorm, squares: Tensor | None, out: Tensor | None
) -> None:
    rows, width = y.shape
    own = min(width, norm.group_size)
    padded = triton.next_power_of_2(own)
    # fmt: off
    _gated_norm[rows, width // own](
        y, x, squares, out, norm.weight, float(norm.eps), norm.gate_first,
        x.shape[1], width, own, norm.group_size, norm.group, norm.groups, padded,
        num_warps=min(max(padded // 512, 1), 16),
    )
    # fmt: on


@triton.jit
def _convolve(
    x,
    mixed,
    tails,
    query_starts,
    reads,
    writes,
    weights,
    biases,
    inputs: tl.constexpr,
    first_channel: tl.constexpr,
    channels: tl.constexpr,
    taps: tl.constexpr,
    padded_taps: tl.constexpr,
    tokens_at_once: tl.constexpr,
    channels_at_once: tl.constexpr,
):
    """Works on tiles of [tokens, taps, channels]. Only the first reaches into the old tail."""
    sequence = tl.program_id(0)
    start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    read = tl.load(reads + sequence).to(tl.int64)
    tap = tl.arange(0, padded_taps)[None, :, None]
    channel = tl.program_id(1) * channels_at_once + tl.arange(0, channels_at_once)[None, None, :]
    inside = (tap < taps) & (channel < channels)
    weight = tl.load(weights + tap * channels + channel, inside, 0.0)
    bias = tl.load(biases + channel, channel < channels, 0.0)
    first = start
    while first < end:
        token = (first + tl.arange(0, tokens_at_once)[:, None, None]).to(tl.int64)
        source, wanted = token + tap - (taps - 1), inside & (token < end)
        new = tl.load(
            x + source * inputs + first_channel + channel, wanted & (source >= start), 0.0
        )
        old = tl.load(
            tails + ((read + 1) * (taps - 1) + source - start) * channels + channel,
            wanted & (source < start) & (read >= 0),
            0.0,
        )
        window = tl.where(source < start, old, new.to(tl.float32))
        y = tl.sum(window * weight, 1, keep_dims=True) + bias
        cells = mixed + token * channels + channel
        tl.store(cells, y * tl.sigmoid(y), (token < end) & (channel < channels))
        tl.debug_barrier()  # every thread has read the old tail
        write = tl.load(writes + token, token < end, -1).to(tl.int64)
        cells = tails + (write * (taps - 1) + tap - 1) * channels + channel
        tl.store(cells, window, wanted & (write >= 0) & (tap > 0))
        first += tokens_at_once


@triton.jit
def _softplus(x):
    # log(1 + e) would lose the digits of a small e.
    e = tl.exp(-tl.abs(x))
    series = e * (1.0 - e * (0.5 - e * (1.0 / 3 - e * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(e < 0.03, series, tl.log(1.0 + e))


@triton.jit
def _scan(
    x,
    mixed,
    out,
    states,
    query_starts,
    reads,
    writes,
    rates,
    step_biases,
    skips,
    least_step,
    most_step,
    length_eps,
    delta_rule: tl.constexpr,
    inputs: tl.constexpr,
    heads: tl.constexpr,
    groups: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    padded_keys: tl.constexpr,
    columns_at_once: tl.constexpr,
):
    sequence, head = tl.program_id(0), tl.program_id(1)
    width: tl.constexpr = heads * value_size
    shared: tl.constexpr = groups * key_size
    rows = tl.arange(0, padded_keys)[:, None]
    columns = tl.program_id(2) * columns_at_once + tl.arange(0, columns_at_once)[None, :]
    in_key, in_value = rows < key_size, columns < value_size
    cells = states + (head * key_size + rows) * value_size + columns
    read = tl.load(reads + sequence).to(tl.int64)
    state = tl.load(cells + read * (width * key_size), in_key & in_value & (read >= 0), 0.0)
    tl.debug_barrier()  # every thread has read the old state
    rate, step_bias = tl.load(rates + head), tl.load(step_biases + head)
    skip = tl.load(skips + head)
    group_rows = head // (heads // groups) * key_size + rows
    own_columns = head * value_size + columns
    token = tl.load(query_starts + sequence).to(tl.int64)
    end = tl.load(query_starts + sequence + 1)
    while token < end:
        source = mixed + token * (2 * shared + width)
        query = tl.load(source + group_rows, in_key, 0.0)
        key = tl.load(source + shared + group_rows, in_key, 0.0)
        value = tl.load(source + 2 * shared + own_columns, in_value, 0.0)
        scalars = x + token * inputs + 2 * (shared + width) + head
        step = _softplus(tl.load(scalars).to(tl.float32) + step_bias)
        step = tl.minimum(tl.maximum(step, least_step), most_step)
        state *= tl.exp(rate * step)
        if delta_rule:
            query *= tl.rsqrt((tl.sum(query * query) + length_eps) * key_size)
            key *= tl.rsqrt(tl.sum(key * key) + length_eps)
            strength = tl.sigmoid(tl.load(scalars + heads).to(tl.float32))
            written = strength * (value - tl.sum(key * state, 0, keep_dims=True))
        else:
            written = step * value
        state += key * written
        result = tl.sum(query * state, 0, keep_dims=True) + skip * value
        tl.store(out + token * width + own_columns, result, in_value)
        write = tl.load(writes + token).to(tl.int64)
        if write >= 0:
            tl.store(cells + write * (width * key_size), state, in_key & in_value)
        token += 1


@triton.jit
def _gated_norm(
    source,
    x,
    squares,
    out,
    weight,
    eps,
    gate_first: tl.constexpr,
    inputs: tl.constexpr,
    width: tl.constexpr,
    own: tl.constexpr,
    group_size: tl.constexpr,
    group: tl.constexpr,
    groups: tl.constexpr,
    padded: tl.constexpr,
):
    """One group of one row. Without `out`, it only writes the group's sum into `squares`."""
    row = tl.program_id(0).to(tl.int64)
    columns, inside = tl.program_id(1) * own + tl.arange(0, padded), tl.arange(0, padded) < own
    y = tl.load(source + row * width + columns, inside, 0.0)
    gate = tl.load(x + row * inputs + columns, inside, 0.0).to(tl.float32)
    gated = y * gate * tl.sigmoid(gate)
    total = tl.sum(gated * gated) if gate_first else tl.sum(y * y)
    if out is None:
        tl.store(squares + row * groups + group, total)
    else:
        if squares is not None:
            total = tl.load(squares + row * groups + group)
        normed = gated * tl.rsqrt(total / group_size + eps) * tl.load(weight + columns, inside, 0.0)
        tl.store(out + row * width + columns, normed, inside)
