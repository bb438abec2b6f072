"""The backend's operations, each one call of a compiled kernel.

The kernels take addresses, so shapes and types are checked here.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline_checkpoint.host import spin_seconds
from shardline_shards import _kernels
from shardline_shards.backends.base import Activation, Attention, Backend, Forward, Norm, Rotary
from shardline_shards.backends.cpu import mixture
from shardline_shards.backends.cpu.activations import describe_activation
from shardline_shards.backends.cpu.cache import PagedCache, new_cache
from shardline_shards.backends.cpu.lora import CpuLora
from shardline_shards.backends.cpu.memory import Arena
from shardline_shards.backends.cpu.packing import PackedMatrix, pack
from shardline_shards.backends.cpu.panels import PANEL, checked
from shardline_shards.backends.cpu.recurrence import describe_layer, describe_norm, describe_states
from shardline_shards.backends.cpu.replay import new_rows, replaying, submit
from shardline_shards.backends.lora import LoraShape
from shardline_shards.backends.mixture import Experts, Router, Routes
from shardline_shards.backends.packed import Weight
from shardline_shards.backends.recurrence import GatedNorm, Recurrence
from shardline_shards.inputs.batch import Batch, Padding


class CpuBackend(Backend[PackedMatrix, PagedCache]):
    name = "cpu"
    device = torch.device("cpu")
    activation_dtype = torch.float32
    block_size = PANEL
    bit_exact = True

    def __init__(
        self,
        dtype: torch.dtype,
        threads: int,
        instruction_set: str | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        self.dtype = dtype
        self.cache_dtype = cache_dtype or dtype
        self.threads = threads
        self.instruction_set = instruction_set or _kernels.instruction_sets()[0]
        self._kernels = _kernels.Kernels(self.instruction_set, self.threads, spin_seconds())
        self._arena = Arena()

    def matrix(
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False
    ) -> PackedMatrix:
        return pack(weight, bias, gated, self.dtype, self._arena, self._kernels)

    def matrix_bytes(self, matrix: PackedMatrix) -> int:
        return sum(part.nbytes for part in matrix.held)

    def cache(self, blocks: int, kv_heads: int, head_size: int) -> PagedCache:
        return new_cache(blocks, kv_heads, head_size, self.cache_dtype)

    def embed(self, ids: Tensor, table: PackedMatrix, first_id: int = 0) -> Tensor:
        if not table.is_table:
            raise ValueError("rows cannot be looked up in a gated matrix")
        if ids.dtype != torch.int32 or not ids.is_contiguous():
            ids = ids.int().contiguous()
        out = new_rows(ids, table.inputs)
        operation = self._kernels.embed(table.handle, first_id, ids.data_ptr(), out.data_ptr())
        submit(operation, ids, table)
        return out

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        out = new_rows(x, width)
        operation = self._kernels.add_norm(
            _norm(norm, width),
            width,
            checked(x, rows, width),
            0 if residual is None else checked(residual, rows, width),
            out.data_ptr(),
        )
        submit(operation, x, norm)
        return out, x if residual is None else residual

    def linear(
        self, x: Tensor, matrix: PackedMatrix, activation: Activation | None = None
    ) -> Tensor:
        out = new_rows(x, matrix.outputs)
        operation = self._kernels.linear(
            matrix.handle,
            describe_activation(activation),
            checked(x, x.shape[0], matrix.inputs),
            out.data_ptr(),
        )
        submit(operation, x, matrix)
        return out

    def attend(self, qkv: Tensor, cache: PagedCache, batch: Batch, attention: Attention) -> Tensor:
        heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
        if (kv_heads, size) != (cache.kv_heads, cache.head_size) or heads % max(kv_heads, 1):
            raise ValueError(f"{heads} heads over {kv_heads} of size {size} do not fit this cache")
        settings = _kernels.Attention(
            heads,
            attention.scale,
            attention.window or 0,
            attention.soft_cap or 0.0,
            _rotary(attention.rotary, size),
            _norm(attention.query_norm, size),
            _norm(attention.key_norm, size),
        )
        source = checked(qkv, batch.positions.shape[0], (heads + 2 * kv_heads) * size)
        out = new_rows(qkv, heads * size)
        operation = self._kernels.attend(settings, cache.handle, source, out.data_ptr())
        submit(operation, qkv, (cache, attention), batch, attention.cache_group)
        return out

    def recur(
        self, x: Tensor, pools: Sequence[Tensor], batch: Batch, cache_group: int, layer: Recurrence
    ) -> Tensor:
        source = checked(x, batch.positions.shape[0], layer.inputs)
        out = new_rows(x, layer.width)
        operation = self._kernels.recur(
            describe_layer(layer), describe_states(pools, layer), source, out.data_ptr()
        )
        submit(operation, x, (tuple(pools), layer), batch, cache_group)
        return out

    def group_squares(self, y: Tensor, x: Tensor, norm: GatedNorm) -> Tensor:
        (rows, width), inputs = y.shape, x.shape[1]
        out = new_rows(y, norm.groups)
        operation = self._kernels.group_squares(
            describe_norm(norm, width, inputs),
            checked(y, rows, width),
            checked(x, rows, inputs),
            out.data_ptr(),
        )
        submit(operation, y, norm)
        return out

    def gated_norm(
        self, y: Tensor, x: Tensor, norm: GatedNorm, squares: Tensor | None = None
    ) -> Tensor:
        (rows, width), inputs = y.shape, x.shape[1]
        out = new_rows(y, width)
        operation = self._kernels.gated_norm(
            describe_norm(norm, width, inputs),
            checked(y, rows, width),
            checked(x, rows, inputs),
            0 if squares is None else checked(squares, rows, norm.groups),
            out.data_ptr(),
        )
        submit(operation, y, norm)
        return out

    def experts(self, experts: Experts) -> mixture.BoundExperts:
        return mixture.bind(experts)

    def route(self, x: Tensor, router: Router) -> Routes:
        return mixture.route(self._kernels, self.linear(x, router.matrix), router)

    def mix(self, x: Tensor, experts: mixture.BoundExperts, routes: Routes) -> Tensor:
        return mixture.mix(self._kernels, x, experts, routes)

    def add_gated(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
        return mixture.add_gated(self._kernels, x, y, gate)

    def lora(self, shape: LoraShape) -> CpuLora:
        return CpuLora(shape, self.dtype, self._arena, self._kernels)

    def accelerate(self, forward: Forward, padding: Padding) -> Forward:
        return replaying(forward, padding(1))


def _norm(norm: Norm | None, width: int) -> _kernels.Norm:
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
