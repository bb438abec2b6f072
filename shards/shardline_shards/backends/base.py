"""The contract between a model and the device that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from shardline_checkpoint.activations import Activation as Activation
from shardline_checkpoint.blocks.attention import Sight
from shardline_checkpoint.cache import BLOCK_SIZE
from shardline_checkpoint.packing import PackedLayout
from shardline_shards.backends.lora import Lora, LoraShape
from shardline_shards.backends.mixture import Experts, Router, Routes
from shardline_shards.backends.packed import Weight
from shardline_shards.backends.recurrence import GatedNorm, Recurrence
from shardline_shards.backends.reductions import Reductions
from shardline_shards.inputs.batch import Batch, Padding

Forward = Callable[[Batch], Tensor]


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm if `centered`. Tensors are float32 [width], on the device."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


@dataclass(frozen=True)
class Rotary:
    """Turns each pair (i, i + half) of a head's first 2 * half values; the rest pass through."""

    cos: Tensor  # float32 [positions, half], on the device
    sin: Tensor


@dataclass(frozen=True)
class Attention:
    """This rank's part of one attention layer. `heads` is a multiple of `kv_heads`."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None  # a query sees this many keys at most, its own included
    soft_cap: float | None = None  # scaled scores become cap * tanh(score / cap)
    query_norm: Norm | None = None  # over each head, before the rotation
    key_norm: Norm | None = None
    cache_group: int = 0  # which of a batch's block tables it reads
    chunked: bool = False  # windows lie end to end, and a query sees only its own
    value_norm: Norm | None = None
    query_gains: Tensor | None = None  # float32 [positions]; multiplies the queries
    sinks: Tensor | None = None  # float32 [heads]: a further score, whose value is zero
    stores: bool = True  # else its rows have only queries. With no heads, it only stores
    # If not 0, there is one KV head, and no values: those are the last so many of a key, which
    # are all that `key_norm` applies to.
    latent: int = 0
    sees: Sight = "past"
    # float32 [heads, 2 * farthest + 1]: added to a scaled score, by how far the key is after the
    # query. A key that is further either way gets the value at that end.
    distance_bias: Tensor | None = None
    borrows_cache: bool = False  # it overwrites that of an earlier layer, and has none of its own

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def stored_values(self) -> int:
        """For each token."""
        return self.stores * self.kv_heads * self.head_size * (1 if self.latent else 2)

    @property
    def inputs(self) -> int:
        return self.heads * self.head_size + self.stored_values


# A backend keeps matrices and caches in layouts of its own; a model only hands them back.
Matrix = TypeVar("Matrix")
Cache = TypeVar("Cache")


class Backend(ABC, Generic[Matrix, Cache]):
    """A handful of fused operations. Activations are contiguous [rows, width] tensors."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of unquantised weights
    cache_dtype: torch.dtype  # `dtype`, or an 8-bit float, which saturates and has no scale
    activation_dtype: torch.dtype
    block_size: int = BLOCK_SIZE
    bit_exact: bool = False  # a row's result does not depend on the other rows
    gathers: bool = False  # its ranks gather activations and do not sum them: see layout.py
    reductions: Reductions = Reductions()

    @abstractmethod
    def matrix(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Take in a projection. A gated one is the gate's rows, then as many rows of `up`."""

    @abstractmethod
    def matrix_bytes(self, matrix: Matrix) -> int:
        """The memory that a matrix holds."""

    @abstractmethod
    def cache(self, blocks: int, kv_heads: int, head_size: int, has_values: bool = True) -> Cache:
        """One layer's keys and values. Host pages stay untouched until they are used.

        A slot that no query can see may hold anything, NaN included.
        """

    @abstractmethod
    def embed(self, ids: Tensor, table: Matrix, first_id: int = 0) -> Tensor:
        """Row `id - first_id` of an ungated matrix, or zeros where it has no such row."""

    @abstractmethod
    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """Return `norm(x + residual)` and `x + residual`. It may overwrite `residual`."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        """`activation(x @ weight.T + bias)`; for a gated matrix, `activation(gate) * up`."""

    @abstractmethod
    def attend(self, qkv: Tensor, cache: Cache, batch: Batch, attention: Attention) -> Tensor:
        """Normalise and rotate, store every row's keys and values, then attend.

        qkv is [tokens, attention.inputs] and may be overwritten.
        The result is [tokens, heads * value_size].
        """

    @abstractmethod
    def multiply(self, x: Tensor, by: Tensor | float) -> Tensor:
        """By a number, or by a tensor of its shape. It may overwrite `x`."""

    @abstractmethod
    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """`cap * tanh(x / cap)`, in float32. It may overwrite `x`."""

    @abstractmethod
    def head_matrices(self, weights: Tensor) -> Any:
        """Take in [heads, outputs, inputs]."""

    @abstractmethod
    def linear_by_head(self, x: Tensor, matrices: Any) -> Tensor:
        """Each head's columns of `x`, times its own matrix."""

    @abstractmethod
    def recur(
        self, x: Tensor, pools: Sequence[Tensor], batch: Batch, cache_group: int, layer: Recurrence
    ) -> Tensor:
        """Take each sequence's state through its tokens. The result is float32 [tokens, width].

        x is [tokens, layer.inputs], and all but its gates may be overwritten. `pools` are float32
        [blocks, *shape] for the layer's `state_shapes`. The group's block table names the state
        that a sequence starts from, and its slots where to store the state after each token.
        Either may be -1, for zeros or nowhere, but a sequence's last token has a block.
        No block is written twice, and only the sequence that writes a block may read it.
        """

    @abstractmethod
    def group_squares(self, y: Tensor, x: Tensor, norm: GatedNorm) -> Tensor:
        """float32 [rows, norm.groups]: this rank's terms of the norm's sums of squares."""

    @abstractmethod
    def gated_norm(
        self, y: Tensor, x: Tensor, norm: GatedNorm, squares: Tensor | None = None
    ) -> Tensor:
        """Normalise and gate `y`, the result of `recur` on `x`. It has the type of `x`.

        Where ranks share a group, `squares` is the sum of their `group_squares`.
        """

    @abstractmethod
    def experts(self, experts: Experts) -> Any:
        """Prepare some of this backend's matrices for `mix`. None is copied."""

    @abstractmethod
    def route(self, x: Tensor, router: Router) -> Routes:
        """Each row's experts, the best first. Even a row of NaN gets real ones, each once."""

    @abstractmethod
    def mix(self, x: Tensor, experts: Any, routes: Routes) -> Tensor:
        """The weighted sum of what each row's experts make of it."""

    @abstractmethod
    def add_gated(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> Tensor:
        """`x + y * sigmoid(gate)` for a gate of [rows, 1], or `x + y`. It may overwrite `x`."""

    @abstractmethod
    def lora(self, shape: LoraShape) -> Lora:
        """Empty slots for the adapters of one matrix."""

    def rounds_activations_to(self, layout: PackedLayout) -> torch.dtype | None:
        """The 8-bit type that a product with such a matrix may round them to."""
        return None

    def give_up(self, operations: Collection[str]) -> str | None:
        """Run these methods in the next best way, and say what that is. None if there is none."""
        return None

    def accelerate(self, forward: Forward, padding: Padding) -> Forward:
        """Return an equivalent of `forward` that may replay recorded work.

        Called once the caches exist. A result is valid until the next call.
        """
        return forward


AnyBackend = Backend[Any, Any]
