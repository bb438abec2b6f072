"""Short steps as recorded work, for each of a few numbers of tokens."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shardline_checkpoint.errors import SetupError
from shardline_shards.backends.base import Forward
from shardline_shards.errors import is_out_of_memory
from shardline_shards.inputs.batch import Batch, Padding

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


class RecordedSteps:
    """A forward pass that pads a step to the next recorded size, and replays that.

    Every recording reads the leading part of one fixed batch, with as many sequences as tokens.
    The sequences that a step leaves over take a token of padding each, and the last ones none.
    A size has two recordings, since a step that only decodes needs fewer kernels.
    """

    def __init__(
        self, forward: Forward, record: Record, sizes: Iterable[int], padding: Padding
    ) -> None:
        self._forward = forward
        self._sizes = sorted(set(sizes))
        self._padding = padding(self._sizes[-1])
        self._fixed = self._padding.map(Tensor.clone)
        self._written = [0 for _ in self._fixed.tensors()]  # the leading rows that are not padding
        # The largest goes first, so that the others fit in the memory that it took.
        self._recordings = {
            (size, mixed): record(partial(forward, self._leading(size, mixed)))
            for size in reversed(self._sizes)
            for mixed in {size > 1, False}
        }

    def __call__(self, batch: Batch) -> Tensor:
        tokens, sequences = len(batch.token_ids), len(batch.context_lengths)
        if tokens > self._sizes[-1] or not batch.is_plain:
            return self._forward(batch)
        size, mixed = self._sizes[bisect_left(self._sizes, tokens)], tokens > sequences
        tensors = batch.tensors(), self._fixed.tensors(), self._padding.tensors()
        for index, (given, fixed, padding) in enumerate(zip(*tensors, strict=True)):
            fixed[tuple(map(slice, given.shape))].copy_(given)
            if len(given) < self._written[index]:
                stale = slice(len(given), self._written[index])
                fixed[stale].copy_(padding[stale])
            self._written[index] = len(given)
        replay, result = self._recordings[size, mixed]
        if mixed:
            spare = slice(sequences + 1, size + 1)
            self._fixed.query_starts[spare].add_(tokens - sequences).clamp_(max=size)
            replay()
            self._fixed.query_starts[spare].copy_(self._padding.query_starts[spare])
        else:
            replay()
        return result[:tokens]

    def _leading(self, size: int, mixed: bool) -> Batch:
        batch = self._fixed.map(lambda x: x[: len(x) - (self._sizes[-1] - size)])
        return replace(batch, max_query_length=1 + mixed)  # kernels ask only if it is above 1
