"""Record a forward pass once, as a chain of kernel calls, and replay it without Python.

The recording runs nothing. Its activations are `Traced` tensors with room for MOST_ROWS rows, and
an operation on one goes onto its tape. A replay runs the same kernels on the first rows of the
same buffers, so it gives the same bits as a plain call.
"""

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardline_shards import _kernels
from shardline_shards.backends.base import Forward
from shardline_shards.inputs.batch import Batch

logger = logging.getLogger(__name__)

MOST_ROWS = 1024  # beyond this, Python's share of a step is too small to matter


class _NotReplayableError(Exception):
    pass


class _Tape:
    def __init__(self) -> None:
        # A chain runs with one description of the batch, and so with one cache group.
        self.chains: list[tuple[int, list[_kernels.Operation]]] = [(0, [])]
        self.held: list[object] = []  # whatever the operations point into
        self._free: defaultdict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)

    def trace(self, buffer: Tensor) -> "Traced":
        self.held.append(buffer)
        traced = buffer.as_subclass(Traced)
        traced.tape, traced.buffer = self, buffer
        return traced

    def rows(self, width: int, dtype: torch.dtype) -> "Traced":
        """A buffer is used again once the model lets go of it, so a few serve all layers."""
        free = self._free[width, dtype]
        buffer = free.pop() if free else torch.empty(MOST_ROWS, width, dtype=dtype)
        traced = self.trace(buffer)
        weakref.finalize(traced, free.append, buffer)
        return traced


class Traced(Tensor):
    """An activation during recording. Torch may describe it, but not compute with it."""

    tape: _Tape
    buffer: Tensor
    is_read = False  # a kernel has its address

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "size"}:
            args[0].is_read |= func.__name__ == "data_ptr"
            with torch._C.DisableTorchFunctionSubclass():
                answer = func(*args, **(kwargs or {}))
            if not isinstance(answer, Tensor):
                return answer
        raise _NotReplayableError(f"torch's {func.__name__}")


def new_rows(like: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """An uninitialised result with as many rows as `like`."""
    if isinstance(like, Traced):
        return like.tape.rows(width, dtype)
    return torch.empty(like.shape[0], width, dtype=dtype)


def submit(
    operation: _kernels.Operation,
    x: Tensor,
    uses: object,
    batch: Batch | None = None,
    cache_group: int = 0,
) -> None:
    """Run an operation on the rows of `x`, or record it. It points into `uses` as well."""
    if isinstance(x, Traced):
        if batch is not None and cache_group != x.tape.chains[-1][0]:
            x.tape.chains.append((cache_group, []))
        x.tape.chains[-1][1].append(operation)
        x.tape.held.append(uses)
    else:
        operation.run(x.shape[0], None if batch is None else _describe(batch, cache_group))


def replaying(forward: Forward, example: Batch) -> Forward:
    """`forward`, replayed; or as it is, if it does anything that cannot be recorded."""
    try:
        return _Replay(forward, example)
    except _NotReplayableError as error:
        logger.debug("Steps are not replayed: the forward pass uses %s", error)
        return forward


class _Replay:
    def __init__(self, forward: Forward, example: Batch) -> None:
        self._forward = forward
        self._tape = tape = _Tape()
        traced = example.map(lambda x: tape.trace(x.new_empty(MOST_ROWS, *x.shape[1:])))
        hidden = forward(traced)
        if not isinstance(hidden, Traced):
            raise _NotReplayableError("a result of its own")
        self._hidden = hidden.buffer
        self._chains = [(group, _kernels.chain(operations)) for group, operations in tape.chains]
        self._groups = range(len(example.block_tables))
        # Attention is given the batch of each replay. What other kernels read has to be copied.
        inputs = enumerate(traced.tensors())
        self._inputs = [(i, x.buffer) for i, x in inputs if isinstance(x, Traced) and x.is_read]

    def __call__(self, batch: Batch) -> Tensor:
        rows = batch.token_ids.shape[0]
        if rows > MOST_ROWS or not batch.is_plain:
            return self._forward(batch)
        tensors = list(batch.tensors())
        for index, buffer in self._inputs:
            buffer[: tensors[index].shape[0]] = tensors[index]
        described = [_describe(batch, group) for group in self._groups]
        for group, chain in self._chains:
            chain.run(rows, described[group])
        return self._hidden[:rows]


def _describe(batch: Batch, cache_group: int) -> _kernels.Batch:
    arrays = (
        batch.positions,
        batch.cache_slots[cache_group],
        batch.query_starts,
        batch.context_lengths,
        batch.block_tables[cache_group],
        batch.span_ends,
    )
    if not all(array.dtype == torch.int32 and array.is_contiguous() for array in arrays):
        raise ValueError("the tensors of a batch must be int32 and contiguous")
    tokens, (sequences, table_width) = batch.token_ids.shape[0], arrays[4].shape
    lengths = [tokens, tokens, sequences + 1, sequences, sequences, tokens]
    if [array.shape[0] for array in arrays] != lengths:
        raise ValueError("the lengths of a batch's tensors do not agree")
    return _kernels.Batch(sequences, table_width, *map(Tensor.data_ptr, arrays))
