"""Decode steps as recorded work: one recording for each of a few batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from shardline_checkpoint.errors import SetupError
from shardline_shards.backends.base import Forward
from shardline_shards.errors import is_out_of_memory
from shardline_shards.inputs.batch import Batch, Padding

DEFAULT_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)

# Takes a function. Returns a way to do its work again, and the tensor where the result then lands.
Recording = tuple[Callable[[], object], Tensor]
Record = Callable[[Callable[[], Tensor]], Recording]


class CudaGraphs:
    """Records as CUDA graphs. They share their scratch memory, since one runs at a time."""

    def __init__(self) -> None:
        self._last: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[], Tensor]) -> Recording:
        work()  # kernels cannot be compiled or loaded during a capture
        graph, pool = torch.cuda.CUDAGraph(), self._last.pool() if self._last else None
        try:
            # In the default mode, a call by NCCL's watchdog thread would spoil the capture.
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                result = work()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise SetupError(f"Pass --cuda-graphs 0: a step cannot be captured. {error}") from error
        self._last = graph
        return graph.replay, result


class RecordedDecodes:
    """A forward pass that pads a decode step to the next recorded size, and replays that.

    Every recording reads the leading part of one fixed batch.
    """

    def __init__(
        self, forward: Forward, record: Record, sizes: Iterable[int], padding: Padding
    ) -> None:
        self._forward = forward
        self._sizes = sorted(set(sizes))
        self._padding = padding(self._sizes[-1])
        self._fixed = self._padding.map(Tensor.clone)
        self._written = 0  # leading sequences of it that are not padding
        # The largest goes first, so that the others fit in the memory that it took.
        self._recordings = {
            size: record(partial(forward, self._leading(size))) for size in reversed(self._sizes)
        }

    def __call__(self, batch: Batch) -> Tensor:
        count = len(batch.context_lengths)
        if batch.max_query_length > 1 or count > self._sizes[-1] or not batch.is_plain:
            return self._forward(batch)
        tensors = batch.tensors(), self._fixed.tensors(), self._padding.tensors()
        for given, fixed, padding in zip(*tensors, strict=True):
            fixed[tuple(map(slice, given.shape))].copy_(given)
            if count < self._written:
                stale = slice(len(given), len(given) + self._written - count)
                fixed[stale].copy_(padding[stale])
        self._written = count
        replay, result = self._recordings[self._sizes[bisect_left(self._sizes, count)]]
        replay()
        return result[:count]

    def _leading(self, size: int) -> Batch:
        return self._fixed.map(lambda x: x[: len(x) - (self._sizes[-1] - size)])
