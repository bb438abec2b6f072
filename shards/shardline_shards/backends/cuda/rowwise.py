"""The kernels that treat each token by itself. They compute in float32.

None writes where it reads: the compiler may give one element to several threads.
"""

# Kernels are in Triton's language, where an annotation is a directive to the compiler.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardline_checkpoint.activations import ClampedSwiglu
from shardline_shards.backends.base import Activation, Attention, Norm
from shardline_shards.backends.cuda.float8 import as_operand, narrow, type_name
from shardline_shards.backends.reference import ReferenceCache
from shardline_shards.inputs.batch import Batch

_COLUMNS_AT_ONCE = 1024
_HEAD_VALUES = 4096  # of the queries that one program moves
_NO_NORM = None, None, 0.0, False


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    out, total = torch.empty_like(x), x if residual is None else torch.empty_like(x)
    padded = triton.next_power_of_2(width)
    _add_norm[(rows,)](
        x, residual, total, out, *_parts(norm), width, padded, num_warps=_warps(padded)
    )
    return out, total


def activate(x: Tensor, activation: Activation | None, gated: bool) -> Tensor:
    """A gated row is the gate's half, then the half that it multiplies."""
    rows, width = len(x), x.shape[1] // (2 if gated else 1)
    out = x.new_empty(rows, width)
    grid = rows, triton.cdiv(width, _COLUMNS_AT_ONCE)
    function: tuple[str | None, float, float]
    if isinstance(activation, ClampedSwiglu):
        function = "clamped_swiglu", float(activation.alpha), float(activation.limit)
    else:
        function = activation, 0.0, 0.0
    _activate[grid](x, out, width, *function, gated, _COLUMNS_AT_ONCE)
    return out


def multiply(x: Tensor, by: Tensor | float) -> Tensor:
    (rows, width), out = x.shape, torch.empty_like(x)
    factors, factor = (by, 1.0) if isinstance(by, Tensor) else (None, float(by))
    grid = rows, triton.cdiv(width, _COLUMNS_AT_ONCE)
    _multiply[grid](x, factors, factor, out, width, _COLUMNS_AT_ONCE)
    return out


def store(qkv: Tensor, cache: ReferenceCache, batch: Batch, attention: Attention) -> Tensor:
    """Normalise and rotate, put the keys and values in the cache, and return the queries."""
    heads, size, rotary = attention.heads, attention.head_size, attention.rotary
    queries = qkv.new_empty(len(qkv), heads * size)
    kv_heads, padded_size = attention.kv_heads * attention.stores, triton.next_power_of_2(size)
    at_once = min(triton.next_power_of_2(max(heads, 1)), max(_HEAD_VALUES // padded_size, 1))
    _store[len(qkv), max(triton.cdiv(heads, at_once), 1)](
        qkv,
        queries,
        as_operand(cache.keys),
        as_operand(cache.values),
        type_name(cache.keys),
        batch.positions,
        batch.cache_slots[attention.cache_group],
        attention.query_gains,
        *((rotary.cos, rotary.sin, rotary.cos.shape[1]) if rotary else (None, None, 0)),
        *_parts(attention.query_norm),
        *_parts(attention.key_norm),
        *_parts(attention.value_norm),
        *(heads, kv_heads, size, attention.latent, attention.inputs),
        *(at_once, triton.next_power_of_2(max(kv_heads, 1)), padded_size),
        num_warps=_warps(max(at_once, kv_heads) * padded_size),
    )
    return queries


def _parts(norm: Norm | None) -> tuple[Tensor | None, Tensor | None, float, bool]:
    return _NO_NORM if norm is None else (norm.weight, norm.bias, float(norm.eps), norm.centered)


def _warps(elements: int) -> int:
    """About 16 elements a thread."""
    return min(max(elements // 512, 1), 16)


@triton.jit
def _moments(x, inside, eps, centered: tl.constexpr, width: tl.constexpr):
    """What a norm subtracts from each row of x, and what it then multiplies by."""
    mean = tl.zeros([x.shape[0], 1], tl.float32)
    if centered:
        mean = tl.sum(x, 1)[:, None] / width
        x = tl.where(inside, x - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + eps)


@triton.jit
def _normalized(x, mean, gain, weight, bias, columns, inside):
    x = (x - mean) * gain * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0)
    return x


@triton.jit
def _add_norm(
    source,
    residual,
    totals,
    out,
    weight,
    bias,
    eps,
    centered: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
):
    columns = tl.arange(0, padded)[None, :]
    inside = columns < width
    cells = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(source + cells, inside, 0.0).to(tl.float32)
    if residual is not None:
        total = (x + tl.load(residual + cells, inside, 0.0)).to(residual.dtype.element_ty)
        tl.store(totals + cells, total, inside)
        x = total.to(tl.float32)
    mean, gain = _moments(x, inside, eps, centered, width)
    tl.store(out + cells, _normalized(x, mean, gain, weight, bias, columns, inside), inside)


@triton.jit
def _activate(
    source,
    out,
    width: tl.constexpr,
    activation: tl.constexpr,
    alpha,
    limit,
    gated: tl.constexpr,
    at_once: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * at_once + tl.arange(0, at_once)
    inside = columns < width
    cells = source + row * (2 * width if gated else width) + columns
    x = tl.load(cells, inside, 0.0).to(tl.float32)
    if activation == "silu":
        x *= tl.sigmoid(x)
    elif activation == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif activation == "sigmoid":
        x = tl.sigmoid(x)
    elif activation == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif activation == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif activation == "clamped_swiglu":
        x = tl.where(x > limit, limit, x)
        x *= tl.sigmoid(alpha * x)
    if gated:
        up = tl.load(cells + width, inside, 0.0).to(tl.float32)
        if activation == "clamped_swiglu":
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + 1
        x *= up
    tl.store(out + row * width + columns, x, inside)


@triton.jit
def _multiply(x, factors, factor, out, width: tl.constexpr, at_once: tl.constexpr):
    columns = tl.program_id(1) * at_once + tl.arange(0, at_once)
    cells, inside = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    values = tl.load(x + cells, inside, 0.0).to(tl.float32) * factor
    if factors is not None:
        values *= tl.load(factors + cells, inside, 0.0).to(tl.float32)
    tl.store(out + cells, values, inside)


@triton.jit
def _move_heads(
    source,
    target,
    target_type: tl.constexpr,
    cos,
    sin,
    position,
    half: tl.constexpr,
    gains,
    weight,
    bias,
    eps,
    centered: tl.constexpr,
    unnormed: tl.constexpr,
    heads,
    size: tl.constexpr,
    padded_heads: tl.constexpr,
    padded_size: tl.constexpr,
):
    """Copy one token's heads, normalised if there is a weight and rotated if there is a half.

    The norm leaves out the first `unnormed` values. If there are any, all that turn are there.
    """
    starts = tl.arange(0, padded_heads)[:, None] * size
    columns = tl.arange(0, padded_size)[None, :]
    in_head = columns < size
    inside = in_head & (starts < heads * size)
    x = tl.load(source + starts + columns, inside, 0.0).to(tl.float32)
    if weight is not None:
        normed = in_head & (columns >= unnormed)
        mean, gain = _moments(tl.where(normed, x, 0.0), normed, eps, centered, size - unnormed)
        x = tl.where(
            normed, _normalized(x, mean, gain, weight, bias, columns - unnormed, normed), x
        )
    if half > 0:
        turned = columns < 2 * half
        partners = (columns + half) % (2 * half)
        y = tl.load(source + starts + partners, inside, 0.0).to(tl.float32)
        if weight is not None:  # noqa: SIM102 (Triton decides each when it compiles)
            if unnormed == 0:
                y = _normalized(y, mean, gain, weight, bias, partners, in_head)
        angles = position * half + columns % half
        y = tl.where(columns < half, -y, y) * tl.load(sin + angles)
        x = tl.where(turned, x * tl.load(cos + angles) + y, x)
    if gains is not None:
        x *= tl.load(gains + position)
    tl.store(target + starts + columns, narrow(x, target_type), inside)


@triton.jit
def _store(
    qkv,
    queries,
    keys,
    values,
    cache_type: tl.constexpr,
    positions,
    cache_slots,
    gains,
    cos,
    sin,
    half: tl.constexpr,
    query_weight,
    query_bias,
    query_eps,
    query_centered: tl.constexpr,
    key_weight,
    key_bias,
    key_eps,
    key_centered: tl.constexpr,
    value_weight,
    value_bias,
    value_eps,
    value_centered: tl.constexpr,
    heads: tl.constexpr,
    kv_heads: tl.constexpr,
    size: tl.constexpr,
    latent: tl.constexpr,
    inputs: tl.constexpr,
    heads_at_once: tl.constexpr,
    padded_kv_heads: tl.constexpr,
    padded_size: tl.constexpr,
):
    """The grid is (token, some heads). A token's first program also stores."""
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * heads_at_once
    position = tl.load(positions + token).to(tl.int64)
    slot = tl.load(cache_slots + token).to(tl.int64) * (kv_heads * size)
    source = qkv + token * inputs
    # fmt: off
    if heads > 0:
        _move_heads(
            source + first * size, queries + (token * heads + first) * size, None,
            cos, sin, position, half, gains,
            query_weight, query_bias, query_eps, query_centered, 0,
            heads - first, size, heads_at_once, padded_size,
        )
    if kv_heads > 0:  # noqa: SIM102
        if first == 0:
            _move_heads(
                source + heads * size, keys + slot, cache_type, cos, sin, position, half, None,
                key_weight, key_bias, key_eps, key_centered, (size - latent) % size,
                kv_heads, size, padded_kv_heads, padded_size,
            )
            if latent == 0:
                _move_heads(
                    source + (heads + kv_heads) * size, values + slot, cache_type,
                    None, None, position, 0, None,
                    value_weight, value_bias, value_eps, value_centered, 0,
                    kv_heads, size, padded_kv_heads, padded_size,
                )
    # fmt: on
