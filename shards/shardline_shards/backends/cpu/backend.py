"""The backend's operations, each one call of a compiled kernel.

The kernels take addresses, so shapes and types are checked here.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardline_checkpoint.host import spin_seconds
from shardline_checkpoint.packing import PackedLayout
from shardline_shards import _kernels
from shardline_shards.backends.base import Activation, Attention, Backend, Forward, Norm
from shardline_shards.backends.cpu import mixture
from shardline_shards.backends.cpu.activations import describe_activation
from shardline_shards.backends.cpu.attention import describe_attention, describe_plain_norm
from shardline_shards.backends.cpu.cache import PagedCache, new_cache
from shardline_shards.backends.cpu.lora import CpuLora
from shardline_shards.backends.cpu.memory import Arena
from shardline_shards.backends.cpu.packing import PackedMatrix, Precision, pack
from shardline_shards.backends.cpu.panels import PANEL, checked
from shardline_shards.backends.cpu.recurrence import describe_layer, describe_norm, describe_states
from shardline_shards.backends.cpu.reductions import CpuReductions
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
    gathers = True

    def __init__(
        self,
        dtype: torch.dtype,
        threads: int,
        instruction_set: str | None = None,
        cache_dtype: torch.dtype | None = None,
        int8_activations: bool = False,
    ) -> None:
        self.dtype = dtype
        self.cache_dtype = cache_dtype or dtype
        self.threads = threads
        self.instruction_set = instruction_set or _kernels.instruction_sets()[0]
        self._kernels = _kernels.Kernels(self.instruction_set, self.threads, spin_seconds())
        # Fixed point rounds activations to 16 bits, which only a 16-bit --dtype allows.
        fixed = self._kernels.has_fixed_point and dtype != torch.float32
        self._precision = Precision(dtype, fixed, int8_activations)
        self._arena = Arena()
        self.reductions = CpuReductions(self._kernels)

    def matrix(
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False
    ) -> PackedMatrix:
        return pack(weight, bias, gated, self._precision, self._arena, self._kernels)

    def rounds_activations_to(self, layout: PackedLayout) -> torch.dtype | None:
        return torch.int8 if self._precision.rounds_to_int8(layout) else None

    def matrix_bytes(self, matrix: PackedMatrix) -> int:
        return sum(part.nbytes for part in matrix.held)

    def cache(
        self, blocks: int, kv_heads: int, head_size: int, has_values: bool = True
    ) -> PagedCache:
        return new_cache(blocks, kv_heads, head_size, has_values, self.cache_dtype)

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
            describe_plain_norm(norm, width),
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
        settings = describe_attention(attention, cache)
        source = checked(qkv, batch.positions.shape[0], attention.inputs)
        out = new_rows(qkv, attention.heads * attention.value_size)
        operation = self._kernels.attend(settings, cache.handle, source, out.data_ptr())
        submit(operation, qkv, (cache, attention), batch, attention.cache_group)
        return out

    def multiply(self, x: Tensor, by: Tensor | float) -> Tensor:
        rows, width = x.shape
        factors, factor = (checked(by, rows, width), 1.0) if isinstance(by, Tensor) else (0, by)
        submit(self._kernels.multiply_rows(width, checked(x, rows, width), factors, factor), x, ())
        return x

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        rows, width = x.shape
        submit(self._kernels.soft_cap(width, cap, checked(x, rows, width)), x, ())
        return x

    def head_matrices(self, weights: Tensor) -> list[PackedMatrix]:
        return [self.matrix(weight) for weight in weights]

    def linear_by_head(self, x: Tensor, matrices: list[PackedMatrix]) -> Tensor:
        heads, first = len(matrices), matrices[0]
        source, out = (
            checked(x, x.shape[0], heads * first.inputs),
            new_rows(x, heads * first.outputs),
        )
        handles = [matrix.handle for matrix in matrices]
        submit(self._kernels.linear_by_head(handles, source, out.data_ptr()), x, matrices)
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
