"""The backend's operations. Importing this raises ImportError where Triton is not installed."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shardline_checkpoint.packing import PackedLayout
from shardline_shards.backends.base import Activation, Attention, Forward, Norm
from shardline_shards.backends.cuda import flash, matmul, mixture, recurrence, routing, rowwise
from shardline_shards.backends.cuda.attention import attend
from shardline_shards.backends.cuda.graphs import CudaGraphs, Record, RecordedSteps
from shardline_shards.backends.cuda.lora import CudaLora
from shardline_shards.backends.cuda.reductions import CudaReductions
from shardline_shards.backends.lora import LoraShape
from shardline_shards.backends.mixture import Experts, Router, Routes
from shardline_shards.backends.packed import Packed, Weight, parts_of
from shardline_shards.backends.recurrence import GatedNorm, Recurrence
from shardline_shards.backends.reference import ReferenceBackend, ReferenceCache, ReferenceMatrix
from shardline_shards.inputs.batch import Batch, Padding

# The reference's other operations take memory by the longest context, or by all the experts.
_CHEAP_TO_CAPTURE = frozenset(
    {"embed", "add_norm", "linear", "linear_by_head", "multiply", "route", "reductions", "soft_cap"}
)


class CudaBackend(ReferenceBackend):
    """Keeps the reference's layouts, and replaces its operations."""

    name = "cuda"
    reductions = CudaReductions()

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        graph_sizes: tuple[int, ...] = (),
        record: Record | None = None,
        cache_dtype: torch.dtype | None = None,
        exact: bool = False,
        float8: bool = False,  # FP8 weights are multiplied as such, by activations rounded to match
        tries_flash: bool = False,
    ) -> None:
        super().__init__(device, dtype, cache_dtype)
        self._graph_sizes = graph_sizes
        self._record = record or CudaGraphs()
        self.bit_exact = self._exact = exact
        self._float8 = float8
        self._has_float8 = False  # some matrix is multiplied so
        own: flash.Attend = partial(attend, block_size=self.block_size, exact=exact)
        self._own_attend, self._attend = own, flash.faster_of(own) if tries_flash else own

    def rounds_activations_to(self, layout: PackedLayout) -> torch.dtype | None:
        return torch.float8_e4m3fn if self._float8 and matmul.multiplies_as_float8(layout) else None

    def give_up(self, operations: Collection[str]) -> str | None:
        if "attend" in operations and self._attend is not self._own_attend:
            self._attend = self._own_attend
            return "FlashAttention is not used."
        if self._has_float8 and {"linear", "mix"} & {*operations}:
            self._float8 = self._has_float8 = False
            return "FP8 weights are widened to 16 bits, and not multiplied as they are."
        if all(name in vars(self) for name in operations):
            return None
        plain = ReferenceBackend(self.device, self.dtype, self.cache_dtype)
        for name in operations:
            setattr(self, name, getattr(plain, name))
        self.bit_exact = False
        if not _CHEAP_TO_CAPTURE.issuperset(operations):
            self._graph_sizes = ()
        return f"These operations run in plain torch: {', '.join(operations)}."

    def matrix(
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False
    ) -> ReferenceMatrix:
        layouts = (part.layout for part in parts_of(weight) if isinstance(part, Packed))
        self._has_float8 |= any(map(self.rounds_activations_to, layouts))
        bias = None if bias is None else bias.to(self.device, self.dtype)
        return replace(super().matrix(weight, gated=gated), bias=bias)

    def embed(self, ids: Tensor, table: ReferenceMatrix, first_id: int = 0) -> Tensor:
        if _unquantised(table) is not None:
            return super().embed(ids, table, first_id)
        return matmul.look_up(ids, table.parts, first_id, self.dtype)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        return rowwise.add_norm(x, residual, norm)

    def linear(
        self, x: Tensor, matrix: ReferenceMatrix, activation: Activation | None = None
    ) -> Tensor:
        # cuBLAS chooses its kernel, and so the order of a sum, by the number of rows.
        if (weight := _unquantised(matrix)) is not None and not self._exact:
            y = torch.nn.functional.linear(x, weight, matrix.bias)
        else:
            y = matmul.product(x, matrix.parts, matrix.bias, float8=self._float8, exact=self._exact)
        return rowwise.activate(y, activation, matrix.gated) if activation or matrix.gated else y

    def attend(
        self, qkv: Tensor, cache: ReferenceCache, batch: Batch, attention: Attention
    ) -> Tensor:
        queries = rowwise.store(qkv, cache, batch, attention)
        return self._attend(queries, cache, batch, attention) if attention.heads else queries

    def linear_by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        if self._exact:
            return matmul.product_by_head(x, matrices)
        return super().linear_by_head(x, matrices)

    def multiply(self, x: Tensor, by: Tensor | float) -> Tensor:
        return rowwise.multiply(x, by)

    def recur(
        self, x: Tensor, pools: Sequence[Tensor], batch: Batch, cache_group: int, layer: Recurrence
    ) -> Tensor:
        return recurrence.recur(x, pools, batch, cache_group, layer)

    def group_squares(self, y: Tensor, x: Tensor, norm: GatedNorm) -> Tensor:
        return recurrence.group_squares(y, x, norm)

    def gated_norm(
        self, y: Tensor, x: Tensor, norm: GatedNorm, squares: Tensor | None = None
    ) -> Tensor:
        return recurrence.gated_norm(y, x, norm, squares)

    def experts(self, experts: Experts) -> mixture.BoundExperts:
        return mixture.bind(experts, self.dtype, self._float8)

    def route(self, x: Tensor, router: Router) -> Routes:
        # 16 bits would make ties of close logits.
        logits = matmul.product(x, router.matrix.parts, router.matrix.bias, torch.float32)
        return routing.route(logits, router)

    def mix(self, x: Tensor, experts: mixture.BoundExperts, routes: Routes) -> Tensor:
        return mixture.mix(x, experts, routes)

    def add_gated(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
        return mixture.add_gated(x, y, gate)

    def lora(self, shape: LoraShape) -> CudaLora:
        return CudaLora(shape, self.device, self.dtype)

    def accelerate(self, forward: Forward, padding: Padding) -> Forward:
        if not self._graph_sizes:
            return forward
        return RecordedSteps(forward, self._record, self._graph_sizes, padding)


def _unquantised(matrix: ReferenceMatrix) -> Tensor | None:
    first, *others = matrix.parts
    return first if isinstance(first, Tensor) and not others else None
