"""Compares each operation of a backend with the reference, on this machine and a small input."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from shardline_checkpoint.config import Quantize
from shardline_shards.backends.base import (
    Activation,
    AnyBackend,
    Attention,
    Norm,
    Rotary,
)
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.inputs.batch import Batch
from shardline_shards.weights.quantized import quantize

log = logging.getLogger(__name__)

_WIDTH = 192
# bitsandbytes' int8 product rounds the activations to 8 bits as well.
_INT8_TOLERANCE = 0.03
# (start, end) of each row of three steps: prompts, a mixed step, and decodes. The first context
# is long enough for a backend to split.
_STEPS = (((0, 560), (0, 15)), ((560, 579), (15, 16)), ((579, 580), (16, 17)))


@dataclass(frozen=True)
class Finding:
    operation: str
    fault: str | None


def check(backend: AnyBackend, mode: Quantize | None = None) -> Iterator[Finding]:
    reference = ReferenceBackend(torch.device("cpu"), backend.dtype)
    tolerance = max(4 * torch.finfo(backend.dtype).eps, 1e-4)
    for name, operation in _operations(mode).items():
        allowed = _INT8_TOLERANCE if name == "bitsandbytes product" else 0
        try:
            with torch.inference_mode():
                found = operation(_Bench(backend, backend.activation_dtype))
                expected = operation(_Bench(reference, backend.activation_dtype))
                fault = _difference(found, expected, max(tolerance, allowed))
        except Exception as error:  # a kernel that does not compile can raise anything
            log.exception("The self-check could not run %s.", name)
            last_line = str(error).strip().rpartition("\n")[2]
            fault = f"raised {type(error).__name__}: {last_line}"
        yield Finding(name, fault)


def _difference(found: list[Tensor], expected: list[Tensor], tolerance: float) -> str | None:
    for own, right in zip(found, expected, strict=True):
        if own.shape != right.shape:
            return f"has shape {list(own.shape)} instead of {list(right.shape)}"
        error = float((own.cpu().float() - right.float()).abs().max() / right.abs().max())
        if not error <= tolerance:  # NaN fails too
            return f"is off by {error:.2g} of its largest value, where {tolerance:.2g} is allowed"
    return None


class _Bench:
    """Runs operations on one backend. Two benches make the same random inputs."""

    def __init__(self, backend: AnyBackend, activation_dtype: torch.dtype) -> None:
        self._backend = backend
        self._activation_dtype = activation_dtype
        self._generator = torch.Generator().manual_seed(0)

    def embed(self) -> list[Tensor]:
        table = self._backend.matrix(self._random(37, _WIDTH))
        return [self._backend.embed(self._integers([0, 10, 25, 46, 47]), table, 10)]

    def add_norm(self) -> list[Tensor]:
        rows = partial(self._activations, 3, _WIDTH)
        first = self._backend.add_norm(rows(), None, self._norm(_WIDTH, centered=True))
        return [*first, *self._backend.add_norm(rows(), rows(), self._norm(_WIDTH))]

    def linear(
        self, activation: Activation | None, gated: bool = False, mode: Quantize | None = None
    ) -> list[Tensor]:
        dense, bias = self._random(128, _WIDTH) * _WIDTH**-0.5, self._random(128)
        cpu, dtype = torch.device("cpu"), self._backend.dtype
        weight = quantize(dense, range(_WIDTH), mode, cpu, dtype) if mode else dense
        matrix = self._backend.matrix(weight, bias, gated=gated)
        inputs = (self._activations(rows, _WIDTH) for rows in (1, 37))
        return [self._backend.linear(x, matrix, activation) for x in inputs]

    def attend(self, every_option: bool) -> list[Tensor]:
        size = 128 if every_option else 64
        angles = self._random(_STEPS[-1][0][1], 32).to(self._backend.device)
        attention = Attention(
            heads=3,
            kv_heads=1,
            head_size=size,
            scale=size**-0.5,
            rotary=Rotary(angles.cos(), angles.sin()),
            window=40 if every_option else None,
            soft_cap=2.0 if every_option else None,
            query_norm=self._norm(size) if every_option else None,
            key_norm=self._norm(size) if every_option else None,
        )
        width = -(-len(angles) // self._backend.block_size)
        tables = torch.randperm(2 * width, generator=self._generator).view(2, width).tolist()
        cache, results = self._backend.cache(2 * width, 1, size), []
        for rows in _STEPS:
            batch = self._batch(rows, tables)
            qkv = self._activations(len(batch.positions), 5 * size)
            results.append(self._backend.attend(qkv, cache, batch, attention))
        return results

    def _batch(self, rows: tuple[tuple[int, int], ...], tables: list[list[int]]) -> Batch:
        size = self._backend.block_size
        tokens = [(t, p) for t, row in zip(tables, rows, strict=True) for p in range(*row)]
        lengths = [end - start for start, end in rows]
        return Batch(
            token_ids=self._integers([0] * len(tokens)),
            positions=self._integers([p for _, p in tokens]),
            cache_slots=self._integers([t[p // size] * size + p % size for t, p in tokens]),
            query_starts=self._integers([0, *accumulate(lengths)]),
            context_lengths=self._integers([end for _, end in rows]),
            block_tables=self._integers(tables),
            max_query_length=max(lengths),
            max_context_length=rows[0][1],
        )

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _activations(self, rows: int, width: int) -> Tensor:
        return self._random(rows, width).to(self._backend.device, self._activation_dtype)

    def _integers(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self._backend.device)

    def _norm(self, width: int, centered: bool = False) -> Norm:
        weight, bias = (self._random(2, width) / 4).to(self._backend.device)
        return Norm(weight + 1, bias if centered else None, 1e-5, centered)


def _operations(mode: Quantize | None) -> dict[str, Callable[[_Bench], list[Tensor]]]:
    return {
        "embedding": _Bench.embed,
        "norm": _Bench.add_norm,
        "product": partial(_Bench.linear, activation=None),
        "gated silu": partial(_Bench.linear, activation="silu", gated=True),
        "gelu": partial(_Bench.linear, activation="gelu"),
        "gated tanh gelu": partial(_Bench.linear, activation="gelu_tanh", gated=True),
        **({f"{mode} product": partial(_Bench.linear, activation=None, mode=mode)} if mode else {}),
        "attention": partial(_Bench.attend, every_option=False),
        "windowed attention": partial(_Bench.attend, every_option=True),
    }
