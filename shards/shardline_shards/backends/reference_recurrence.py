"""The reference backend's recurrent operations. All sequences advance together, token by token."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from shardline_shards.backends.recurrence import LENGTH_EPS, GatedNorm, Recurrence
from shardline_shards.inputs.batch import Batch


def recur(
    x: Tensor, pools: Sequence[Tensor], batch: Batch, cache_group: int, layer: Recurrence
) -> Tensor:
    reads = batch.block_tables[cache_group].select(1, 0).long()
    writes = batch.cache_slots[cache_group].long()
    starts, lasts = batch.query_starts[:-1].long(), batch.query_starts[1:].long() - 1
    states = [
        _where(reads >= 0, pool.index_select(0, reads.clamp(min=0)), pool.new_zeros(()))
        for pool in pools
    ]
    out = x.new_empty(len(x), layer.width, dtype=torch.float32)
    result = out.new_zeros(len(starts), layer.width)
    for offset in range(batch.max_query_length):
        # A sequence that has ended repeats the stores of its last token.
        running, tokens = starts + offset <= lasts, lasts.minimum(starts + offset)
        new_result, *new_states = _advance(layer, x.index_select(0, tokens).float(), *states)
        result = _where(running, new_result, result)
        states = [_where(running, *pair) for pair in zip(new_states, states, strict=True)]
        out.index_copy_(0, tokens, result)
        # A token without a block borrows that of the last token, which overwrites it.
        blocks = writes.index_select(0, tokens)
        blocks = blocks.where(blocks >= 0, writes.index_select(0, lasts))
        for pool, state in zip(pools, states, strict=True):
            pool.index_copy_(0, blocks, state)
    return out


def group_squares(y: Tensor, x: Tensor, norm: GatedNorm) -> Tensor:
    own = _measured(y, x, norm).square().sum(1, keepdim=True)
    return functional.pad(own, (norm.group, norm.groups - norm.group - 1))


def gated_norm(y: Tensor, x: Tensor, norm: GatedNorm, squares: Tensor | None) -> Tensor:
    if squares is None:
        squares = _measured(y, x, norm).unflatten(1, (-1, norm.group_size)).square().sum(2)
    else:
        squares = squares.narrow(1, norm.group, 1)
    factors = torch.rsqrt(squares / norm.group_size + norm.eps).unsqueeze(2)
    normed: Tensor = (_gated(y, x).unflatten(1, (factors.shape[1], -1)) * factors).flatten(1)
    return (normed * norm.weight).to(x.dtype)


def _gated(y: Tensor, x: Tensor) -> Tensor:
    return y * functional.silu(x.narrow(1, 0, y.shape[1]).float())


def _measured(y: Tensor, x: Tensor, norm: GatedNorm) -> Tensor:
    return _gated(y, x) if norm.gate_first else y


def _where(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return chosen.where(rows.view(-1, *[1] * (chosen.dim() - 1)), other)


def _advance(layer: Recurrence, x: Tensor, *states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One token of each sequence: its result, and the tail and the heads' states after it."""
    tail, state = states
    widths = [layer.width, layer.channels, layer.heads, layer.heads * layer.delta_rule]
    _, channels, steps, strengths = x.split(widths, dim=1)
    window = torch.cat([tail, channels.unsqueeze(1)], dim=1)
    mixed = functional.silu((window * layer.filter).sum(1) + layer.filter_bias)
    *shared, values = mixed.split([layer.groups * layer.key_size] * 2 + [layer.width], dim=1)
    # Queries and keys are [sequences, heads, 1, key_size], and values [..., 1, value_size].
    queries, keys = (
        each.unflatten(1, (layer.groups, 1, 1, -1))
        .expand(-1, -1, layer.heads // layer.groups, -1, -1)
        .flatten(1, 2)
        for each in shared
    )
    values = values.unflatten(1, (layer.heads, 1, -1))
    steps = functional.softplus(steps + layer.step_bias).clamp(*layer.step_limits)
    state = state * _by_head((layer.rate * steps).exp())
    if layer.delta_rule:
        queries, keys = _unit(queries) * layer.key_size**-0.5, _unit(keys)
        written = _by_head(strengths.sigmoid()) * (values - keys @ state)
    else:
        written = _by_head(steps) * values
    state = state + keys.mT * written
    result = queries @ state + _by_head(layer.skip) * values
    return result.flatten(1), window.narrow(1, 1, tail.shape[1]), state


def _by_head(x: Tensor) -> Tensor:
    return x.view(*x.shape, 1, 1)


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + LENGTH_EPS)
