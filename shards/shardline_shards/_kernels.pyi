"""The compiled CPU kernels; csrc/operations.h describes their arguments.

Memory is passed by address, 0 for none. Its owner must keep it alive.
"""

import enum
from collections.abc import Sequence
from typing import TypeAlias

_Address: TypeAlias = int

class Format(enum.Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    int8 = 3
    four_bit = 4
    fixed_bfloat16 = 5
    fixed_four_bit = 6
    float8_e4m3fn = 7
    float8_e5m2 = 8
    grouped = 9
    fixed_grouped = 10
    grouped_a8 = 11

class Values(enum.Enum):
    integer = 0
    codebook = 1
    float8_e4m3fn = 2
    float8_e5m2 = 3

class Scale(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    float8_e4m3fn = 3
    float8_e8m0fnu = 4
    int8 = 5
    uint4 = 6

class Function(enum.Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    relu2 = 4
    clamped_swiglu = 5
    sigmoid = 6
    relu = 7

class Activation:
    def __init__(self, function: Function, alpha: float, limit: float, /) -> None: ...

class Grouping:
    def __init__(
        self,
        values: Values,
        bits: int,
        zero: int,
        scale_type: Scale,
        super_type: Scale,
        super_divides: bool,
        panel_bytes: int,
        starts: Sequence[int],
        run_count: int,
        steps: int,
        runs: _Address,
        order: _Address,
        /,
    ) -> None: ...

class Matrix:
    def __init__(
        self,
        format: Format,
        outputs: int,
        inputs: int,
        gated: bool,
        panels: _Address,
        bias: _Address,
        scales: _Address,
        codebook: _Address,
        grouping: Grouping | None,  # its owner must keep it alive too
        /,
    ) -> None: ...

class Stack:
    def __init__(self, parts: Sequence[Matrix], gated: bool, /) -> None: ...

class Norm:
    def __init__(self, weight: _Address, bias: _Address, eps: float, centered: bool, /) -> None: ...

class Cache:
    def __init__(
        self, format: Format, blocks: int, kv_heads: int, head_size: int, data: _Address, /
    ) -> None: ...

class Rotary:
    def __init__(self, cos: _Address, sin: _Address, positions: int, half: int, /) -> None: ...

class Sight(enum.Enum):
    past = 0
    span = 1
    after_span = 2
    only_span = 3

class Attention:
    def __init__(
        self,
        sizes: tuple[int, int, int],  # heads, window, latent
        scale: float,
        soft_cap: float,
        rotary: Rotary,
        query_norm: Norm,
        key_norm: Norm,
        value_norm: Norm,
        chunked: bool,
        stores: bool,
        sinks: _Address,
        gains: _Address,
        gain_count: int,
        sees: Sight,
        distance_bias: _Address,
        farthest: int,
        /,
    ) -> None: ...

class Recurrence:
    def __init__(
        self,
        delta_rule: bool,
        sizes: tuple[int, int, int, int, int],  # heads, groups, key_size, value_size, taps
        filter: _Address,
        filter_bias: _Address,
        rate: _Address,
        step_bias: _Address,
        skip: _Address,
        step_limits: tuple[float, float],
        /,
    ) -> None: ...

class GatedNorm:
    def __init__(
        self,
        weight: _Address,
        eps: float,
        gate_first: bool,
        sizes: tuple[int, int, int, int, int],  # width, inputs, group_size, group, groups
        /,
    ) -> None: ...

class States:
    def __init__(self, blocks: int, tails: _Address, heads: _Address, /) -> None: ...

class Routing:
    def __init__(
        self,
        sizes: Sequence[int],
        renormalize: bool,
        sigmoid: bool,
        scale: float,
        correction: _Address,
        scales: _Address,
        /,
    ) -> None: ...

class Routes:
    def __init__(self, chosen: int, experts: _Address, weights: _Address, /) -> None: ...

class Experts:
    """It must outlive the operations that are given it."""

    def __init__(
        self,
        ups: Sequence[Stack],
        downs: Sequence[Stack],
        activation: Activation,
        scales_inputs: bool,
        /,
    ) -> None: ...

class Lora:
    def __init__(
        self,
        format: Format,
        inputs: int,
        gated: bool,
        slots: int,
        slot_bytes: int,
        most_rank: int,
        piece_count: int,
        pieces: _Address,
        ranks: _Address,
        scales: _Address,
        data: _Address,
        /,
    ) -> None: ...

class Batch:
    def __init__(
        self,
        sequences: int,
        table_width: int,
        positions: _Address,
        cache_slots: _Address,
        query_starts: _Address,
        context_lengths: _Address,
        block_tables: _Address,
        span_ends: _Address,
        /,
    ) -> None: ...

class Operation:
    """A kernel bound to its buffers. It runs without the GIL, on as many rows as they hold."""

    def run(self, rows: int, batch: Batch | None = None) -> None: ...

def chain(operations: Sequence[Operation], /) -> Operation:
    """One operation that runs these in order."""

def instruction_sets() -> list[str]:
    """The builds that this processor can run, the fastest first.

    All give the same bits, except `portable` on x86-64.
    """

class Kernels:
    """One build of the kernels, with a pool of threads."""

    def __init__(self, instruction_set: str, threads: int, spin_seconds: float, /) -> None: ...
    @property
    def threads(self) -> int: ...
    def embed(self, table: Stack, first_id: int, ids: _Address, out: _Address, /) -> Operation: ...
    def add_norm(
        self, norm: Norm, width: int, x: _Address, residual: _Address, out: _Address, /
    ) -> Operation: ...
    def linear(
        self, matrix: Stack, activation: Activation, x: _Address, out: _Address, /
    ) -> Operation: ...
    def attend(
        self, attention: Attention, cache: Cache, qkv: _Address, out: _Address, /
    ) -> Operation: ...
    def recur(
        self, layer: Recurrence, states: States, x: _Address, out: _Address, /
    ) -> Operation: ...
    def group_squares(
        self, norm: GatedNorm, y: _Address, x: _Address, out: _Address, /
    ) -> Operation: ...
    def gated_norm(
        self, norm: GatedNorm, y: _Address, x: _Address, squares: _Address, out: _Address, /
    ) -> Operation: ...
    def route(self, routing: Routing, logits: _Address, routes: Routes, /) -> Operation: ...
    def experts_up(
        self, experts: Experts, routes: Routes, x: _Address, out: _Address, /
    ) -> Operation: ...
    def experts_down(
        self, experts: Experts, routes: Routes, x: _Address, out: _Address, /
    ) -> Operation: ...
    def add_gated(self, width: int, x: _Address, y: _Address, gates: _Address, /) -> Operation: ...
    def multiply_rows(
        self, width: int, x: _Address, factors: _Address, factor: float, /
    ) -> Operation: ...
    def linear_by_head(
        self, matrices: Sequence[Stack], x: _Address, out: _Address, /
    ) -> Operation: ...
    def soft_cap(self, width: int, cap: float, x: _Address, /) -> Operation: ...
    def softmax(self, width: int, log: bool, x: _Address, out: _Address, /) -> Operation: ...
    def total(self, width: int, x: _Address, out: _Address, /) -> Operation: ...
    def threshold(
        self, width: int, merits: _Address, weights: _Address, shares: _Address, out: _Address, /
    ) -> Operation: ...
    def add_lora(
        self,
        lora: Lora,
        activation: Activation,
        slots: _Address,
        x: _Address,
        y: _Address,
        out: _Address,
        /,
    ) -> Operation: ...
    @property
    def has_fixed_point(self) -> bool: ...
    def pack_fixed_bfloat16(
        self, rows: _Address, panels: int, inputs: int, out: _Address, /
    ) -> None: ...
    def pack_codes(
        self,
        grouping: Grouping,
        codes: _Address,
        high_codes: _Address,
        rows: _Address,
        panels: int,
        inputs: int,
        order: _Address,
        out: _Address,
        /,
    ) -> None: ...
    def read_memory(self, data: _Address, bytes: int, /) -> None:
        """Read whole MiB as fast as the machine can, for a benchmark to time."""
    def do_arithmetic(self, operations: int, /) -> None:
        """Do at least so many float32 operations in registers, for a benchmark to time."""

class DeadlinePassed(TimeoutError): ...

class Exchange:
    """Collectives among the ranks that have mapped one zero-filled region."""

    timeout: float
    @staticmethod
    def region_bytes(size: int, /) -> int: ...
    def __init__(
        self, region: _Address, rank: int, size: int, timeout: float, spin_seconds: float, /
    ) -> None: ...
    def sum(self, x: _Address, width: int, /) -> Operation: ...
    def gather_columns(
        self, x: _Address, stride: int, out: _Address, widths: Sequence[int], groups: int, /
    ) -> Operation: ...
    def gather(self, x: _Address, out: _Address, bytes: int, /) -> None: ...
    def broadcast(self, x: _Address, bytes: int, /) -> None: ...
