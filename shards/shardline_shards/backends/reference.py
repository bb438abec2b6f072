"""Every operation in plain torch: the oracle for the other backends, and the path of last resort.

No value is read back to the host, so it runs unchanged on any device. A result has the type of
the activations that it was given, which need not be the type of the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardline_checkpoint.activations import ClampedSwiglu
from shardline_shards.backends import reference_mixture, reference_recurrence
from shardline_shards.backends.base import Activation, Attention, Backend, Norm, Rotary
from shardline_shards.backends.lora import LoraShape
from shardline_shards.backends.mixture import Experts, Router, Routes
from shardline_shards.backends.packed import Part, Weight, dequantize, parts_of
from shardline_shards.backends.recurrence import GatedNorm, Recurrence
from shardline_shards.backends.reference_lora import ReferenceLora
from shardline_shards.inputs.batch import Batch

_TILE_ROWS = 32  # queries of one sequence that share one copy of its context
_ELEMENTS_AT_ONCE = 1 << 23  # bounds the scratch memory of attention and of unpacked weights


@dataclass(frozen=True)
class ReferenceMatrix:
    parts: tuple[Part, ...]  # one below the other
    bias: Tensor | None
    gated: bool


@dataclass(frozen=True)
class ReferenceCache:
    keys: Tensor  # [slots, kv_heads, head_size]
    values: Tensor  # the keys again, if it has none


class ReferenceBackend(Backend[ReferenceMatrix, ReferenceCache]):
    name = "reference"

    def __init__(
        self, device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype | None = None
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.cache_dtype = cache_dtype or dtype
        self.activation_dtype = dtype

    def matrix(
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False
    ) -> ReferenceMatrix:
        parts = tuple(
            part.to(self.device, self.dtype, copy=True).contiguous()  # it may lie in a file
            if isinstance(part, Tensor)
            else part.to(self.device)
            for part in parts_of(weight)
        )
        if bias is not None:
            bias = bias.to(self.device, torch.float32)
        return ReferenceMatrix(parts, bias, gated)

    def matrix_bytes(self, matrix: ReferenceMatrix) -> int:
        return sum(held.nbytes for held in (*matrix.parts, matrix.bias) if held is not None)

    def cache(
        self, blocks: int, kv_heads: int, head_size: int, has_values: bool = True
    ) -> ReferenceCache:
        shape = (1 + has_values, blocks * self.block_size, kv_heads, head_size)
        held = torch.empty(shape, dtype=self.cache_dtype, device=self.device)
        return ReferenceCache(held[0], held[-1])

    def embed(self, ids: Tensor, table: ReferenceMatrix, first_id: int = 0) -> Tensor:
        found = []
        for part in table.parts:
            rows = ids.long() - first_id
            held = rows.clamp(0, part.shape[0] - 1)
            values = _unpacked_rows(part, held).to(self.dtype)
            found.append(values.masked_fill((rows != held).unsqueeze(1), 0))
            first_id += part.shape[0]
        return sum(found[1:], found[0])

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _normalize(total.float(), norm).to(x.dtype), total

    def linear(
        self, x: Tensor, matrix: ReferenceMatrix, activation: Activation | None = None
    ) -> Tensor:
        y = torch.cat([_product(x, part) for part in matrix.parts], dim=-1).float()
        if matrix.bias is not None:
            y = y + matrix.bias
        return activate(y, activation, matrix.gated).to(x.dtype)

    def attend(
        self, qkv: Tensor, cache: ReferenceCache, batch: Batch, attention: Attention
    ) -> Tensor:
        heads, positions = qkv.float().unflatten(1, (-1, attention.head_size)), batch.positions
        if attention.stores:
            _store_heads(heads[:, attention.heads :], cache, batch, attention)
        if not attention.heads:
            return qkv[:, :0]
        queries = _rotate(
            _normalize(heads[:, : attention.heads], attention.query_norm),
            attention.rotary,
            positions,
        )
        if attention.query_gains is not None:
            queries = queries * attention.query_gains.index_select(0, positions).view(-1, 1, 1)
        return self._attend_in_tiles(queries, cache, batch, attention).flatten(1).to(qkv.dtype)

    def multiply(self, x: Tensor, by: Tensor | float) -> Tensor:
        return x * by

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (x / cap).tanh_().mul_(cap)

    def head_matrices(self, weights: Tensor) -> Tensor:
        return weights.to(self.device, self.dtype, copy=True).contiguous()

    def linear_by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        wide = torch.float32 if x.is_cpu else x.dtype  # as in `_product`
        heads = x.unflatten(1, (len(matrices), -1)).transpose(0, 1).to(wide)
        products = torch.bmm(heads, matrices.mT.to(wide))
        return products.transpose(0, 1).flatten(1).to(x.dtype).contiguous()

    def recur(
        self, x: Tensor, pools: Sequence[Tensor], batch: Batch, cache_group: int, layer: Recurrence
    ) -> Tensor:
        return reference_recurrence.recur(x, pools, batch, cache_group, layer)

    def group_squares(self, y: Tensor, x: Tensor, norm: GatedNorm) -> Tensor:
        return reference_recurrence.group_squares(y, x, norm)

    def gated_norm(
        self, y: Tensor, x: Tensor, norm: GatedNorm, squares: Tensor | None = None
    ) -> Tensor:
        return reference_recurrence.gated_norm(y, x, norm, squares)

    def experts(self, experts: Experts) -> Any:
        return experts

    def route(self, x: Tensor, router: Router) -> Routes:
        return reference_mixture.route(self.linear(x.float(), router.matrix), router)

    def mix(self, x: Tensor, experts: Any, routes: Routes) -> Tensor:
        return reference_mixture.mix(self.linear, x, experts, routes)

    def add_gated(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
        return reference_mixture.add_gated(x, y, gate)

    def lora(self, shape: LoraShape) -> ReferenceLora:
        return ReferenceLora(shape, self.device, self.dtype, activate)

    def _attend_in_tiles(
        self, queries: Tensor, cache: ReferenceCache, batch: Batch, attention: Attention
    ) -> Tensor:
        """Cut the ragged batch into equal tiles, each from one sequence, padding the short ones."""
        tokens, sequences = len(queries), len(batch.context_lengths)
        height = min(batch.max_query_length, _TILE_ROWS)
        tiles = min(sequences * -(-batch.max_query_length // height), sequences + tokens // height)
        sequence, place = _places_in_tiles(batch, height)

        def spread(x: Tensor) -> Tensor:
            padded = x.new_zeros(tiles * height, *x.shape[1:]).index_copy_(0, place, x)
            return padded.view(tiles, height, *x.shape[1:])

        slots = self._context_slots(batch, attention).index_select(0, spread(sequence).select(1, 0))
        per_key = attention.heads * height + 2 * attention.kv_heads * attention.head_size
        at_once = max(1, _ELEMENTS_AT_ONCE // (slots.shape[1] * per_key))
        sights = spread(_sights(batch, sequence, attention))
        parts = (x.split(at_once) for x in (spread(queries), sights, slots))
        results = [_attend(*part, cache, attention) for part in zip(*parts, strict=True)]  # type: ignore[call-arg]
        return torch.cat(results).flatten(0, 1).index_select(0, place)

    def _context_slots(self, batch: Batch, attention: Attention) -> Tensor:
        """[sequences, keys]. A key that no query sees may be NaN, so a seen one stands in."""
        tables, ends = batch.block_tables[attention.cache_group], batch.context_lengths.long()
        length = min(batch.max_context_length, tables.shape[1] * self.block_size)
        positions = torch.arange(length, device=ends.device)
        if attention.window is not None:
            first_queries = ends - batch.query_starts.diff()
            positions = positions.maximum(_first_seen(first_queries, attention).unsqueeze(1))
        positions = positions.minimum((ends - 1).clamp(min=0).unsqueeze(1))
        blocks = tables.long().gather(1, positions // self.block_size)
        return blocks * self.block_size + positions % self.block_size


def activate(x: Tensor, activation: Activation | None, gated: bool = False) -> Tensor:
    """A gated row is the gate's half, then the half that it multiplies."""
    if gated:
        gate, up = x.chunk(2, dim=-1)
        if isinstance(activation, ClampedSwiglu):
            up = up.clamp(-activation.limit, activation.limit) + 1
        return activate(gate, activation) * up
    if activation is None:
        return x
    if isinstance(activation, ClampedSwiglu):
        x = x.clamp(max=activation.limit)
        return x * torch.sigmoid(activation.alpha * x)
    if activation == "sigmoid":
        return x.sigmoid()
    if activation == "relu":
        return x.relu()
    if activation == "relu2":
        return x.relu().square()
    if activation == "silu":
        return functional.silu(x)
    return functional.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def _unpacked_rows(part: Part, rows: slice | Tensor) -> Tensor:
    return part[rows] if isinstance(part, Tensor) else dequantize(part.rows(rows))


def _product(x: Tensor, part: Part) -> Tensor:
    if x.device.type == "cpu":
        x = x.float()  # most CPUs multiply 16-bit matrices many times slower than they widen them
    elif isinstance(part, Tensor):
        return functional.linear(x, part.to(x.dtype))
    outputs, at_once = part.shape[0], max(1, _ELEMENTS_AT_ONCE // part.shape[1])
    slabs = (_unpacked_rows(part, slice(i, i + at_once)) for i in range(0, outputs or 1, at_once))
    return torch.cat([functional.linear(x, slab.to(x.dtype)) for slab in slabs], dim=-1)


def _store(held: Tensor, slots: Tensor, new: Tensor) -> None:
    if held.itemsize == 1:  # too large a value would become NaN or infinite
        largest = torch.finfo(held.dtype).max
        new = new.clamp(-largest, largest).to(held.dtype).view(torch.uint8)
        held = held.view(torch.uint8)  # torch has no index_copy_ for 8-bit floats
    held.index_copy_(0, slots, new.to(held.dtype))


def _store_heads(heads: Tensor, cache: ReferenceCache, batch: Batch, attention: Attention) -> None:
    keys, values = heads[:, : attention.kv_heads], heads[:, attention.kv_heads :]
    plain, normed = keys.split(
        [attention.head_size - attention.value_size, attention.value_size], -1
    )
    keys = torch.cat([plain, _normalize(normed, attention.key_norm)], -1)
    slots = batch.cache_slots[attention.cache_group].long()
    _store(cache.keys, slots, _rotate(keys, attention.rotary, batch.positions))
    if not attention.latent:
        _store(cache.values, slots, _normalize(values, attention.value_norm))


def _first_seen(positions: Tensor, attention: Attention) -> Tensor:
    assert attention.window
    return positions - (positions % attention.window if attention.chunked else attention.window - 1)


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight
    return x if norm.bias is None else x + norm.bias


def _rotate(heads: Tensor, rotary: Rotary | None, positions: Tensor) -> Tensor:
    """[tokens, heads, head_size]"""
    if rotary is None:
        return heads
    cos, sin = (table.index_select(0, positions).unsqueeze(1) for table in (rotary.cos, rotary.sin))
    half = cos.shape[-1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)


def _places_in_tiles(batch: Batch, height: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its row when every sequence begins a new tile."""
    starts = batch.query_starts.long()
    token = torch.arange(len(batch.positions), device=starts.device)
    sequence = torch.searchsorted(starts, token, right=True) - 1
    padding = -starts.diff() % height
    return sequence, token + (padding.cumsum(0) - padding).index_select(0, sequence)


def _sights(batch: Batch, sequence: Tensor, attention: Attention) -> Tensor:
    """[tokens, 3]: each one's place in its sequence, and the first and last keys that it sees."""
    cached = (batch.context_lengths - batch.query_starts[1:]).index_select(0, sequence)
    places = cached + torch.arange(len(sequence), device=sequence.device)
    first = _first_seen(places, attention) if attention.window else torch.zeros_like(places)
    last, span_ends = places, batch.span_ends.long()
    if attention.sees == "span":
        last = places.maximum(span_ends - 1)
    elif attention.sees == "after_span":
        first = span_ends.minimum(places)
    elif attention.sees == "only_span":
        last = (span_ends - 1).clamp(min=0)
    return torch.stack([places, first, last], 1)


def _attend(
    queries: Tensor, sights: Tensor, slots: Tensor, cache: ReferenceCache, attention: Attention
) -> Tensor:
    """queries [tiles, rows, heads, size], sights [tiles, rows, 3], slots [tiles, keys]"""
    keys, values = (
        held.index_select(0, slots.flatten()).unflatten(0, slots.shape).float()
        for held in (cache.keys, cache.values)
    )
    grouped = queries.unflatten(2, (attention.kv_heads, -1)) * attention.scale
    scores = torch.einsum("trhgd,tkhd->thgrk", grouped, keys)
    if attention.soft_cap is not None:
        scores = torch.tanh(scores / attention.soft_cap) * attention.soft_cap
    places = torch.arange(slots.shape[1], device=slots.device)
    own, first, last = sights.split(1, -1)
    if (bias := attention.distance_bias) is not None:
        farthest = bias.shape[1] // 2
        columns = (places - own).clamp(-farthest, farthest) + farthest
        scores += bias[:, columns].unflatten(0, (attention.kv_heads, -1)).permute(2, 0, 1, 3, 4)
    unseen = (places < first) | (places > last)
    scores.masked_fill_(unseen.unsqueeze(1).unsqueeze(1), -torch.inf)
    if attention.sinks is not None:
        sinks = attention.sinks.view(attention.kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], -1)
    weights, values = scores.softmax(-1)[..., : len(places)], values[..., -attention.value_size :]
    return torch.einsum("thgrk,tkhd->trhgd", weights, values).flatten(2, 3)
