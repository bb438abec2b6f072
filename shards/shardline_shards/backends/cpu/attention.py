"""An attention layer and its norms, as the kernels take them."""

from shardline_shards import _kernels
from shardline_shards.backends.base import Attention, Norm, Rotary
from shardline_shards.backends.cpu.cache import PagedCache
from shardline_shards.backends.cpu.panels import checked

_LATENT_STEP = 8  # values of a latent that the kernel sums together


def describe_attention(attention: Attention, cache: PagedCache) -> _kernels.Attention:
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    shape = cache.kv_heads, cache.head_size, cache.has_values
    if (kv_heads, size, not attention.latent) != shape or heads % max(kv_heads, 1):
        raise ValueError(f"{heads} heads over {kv_heads} of size {size} do not fit this cache")
    if attention.latent % _LATENT_STEP or attention.latent > size:
        raise ValueError(f"a key of {size} values cannot end in a latent of {attention.latent}")
    gains, sinks, bias = attention.query_gains, attention.sinks, attention.distance_bias
    farthest = 0 if bias is None else bias.shape[1] // 2
    return _kernels.Attention(
        (heads, attention.window or 0, attention.latent),
        attention.scale,
        attention.soft_cap or 0.0,
        _rotary(attention.rotary, size),
        describe_plain_norm(attention.query_norm, size),
        describe_plain_norm(attention.key_norm, attention.value_size),
        describe_plain_norm(attention.value_norm, size),
        attention.chunked,
        attention.stores,
        0 if sinks is None or not heads else checked(sinks, heads),
        *((0, 0) if gains is None else (checked(gains, len(gains)), len(gains))),
        _kernels.Sight[attention.sees],
        0 if bias is None else checked(bias, heads, 2 * farthest + 1),
        farthest,
    )


def describe_plain_norm(norm: Norm | None, width: int) -> _kernels.Norm:
    if norm is None:
        return _kernels.Norm(0, 0, 0.0, False)
    bias = 0 if norm.bias is None else checked(norm.bias, width)
    return _kernels.Norm(checked(norm.weight, width), bias, norm.eps, norm.centered)


def _rotary(rotary: Rotary | None, head_size: int) -> _kernels.Rotary:
    if rotary is None:
        return _kernels.Rotary(0, 0, 0, 0)
    positions, half = rotary.cos.shape
    if 2 * half > head_size:
        raise ValueError(f"cannot rotate {2 * half} values of a head of {head_size}")
    cos, sin = checked(rotary.cos, positions, half), checked(rotary.sin, positions, half)
    return _kernels.Rotary(cos, sin, positions, half)
