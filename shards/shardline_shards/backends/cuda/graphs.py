"""Decode steps as recorded work: one recording for each of a few batch sizes."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from shardline_checkpoint.errors import SetupError
from shardline_shards.backends.base import Forward
from shardline_shards.errors import is_out_of_memory
from shardline_shards.inputs.batch import Batch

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

    A recording reads fixed buffers. A padding row is token 0 at position 0 of the spare block.
    """

    def __init__(
        self,
        forward: Forward,
        record: Record,
        sizes: Iterable[int],
        *,
        spare_block: int,
        block_size: int,
        max_context_length: int,
        device: torch.device,
    ) -> None:
        self._forward = forward
        self._sizes = sorted(set(sizes))
        self._spare_block = spare_block
        self._max_context_length = max_context_length
        rows = -(-self._sizes[-1] // 4) * 4  # Triton compiles anew for a pointer off 16 bytes
        width = -(-max_context_length // block_size)
        full = partial(torch.full, dtype=torch.int32, device=device)
        # Token ids, positions, cache slots and context lengths.
        self._padding = torch.stack([full([rows], n) for n in (0, 0, spare_block * block_size, 1)])
        self._vectors = self._padding.clone()
        self._tables = full([rows, width], spare_block)
        self._query_starts = torch.arange(rows + 1, dtype=torch.int32, device=device)
        # The largest goes first, so that the others fit in the memory that it took.
        self._recordings = {
            size: record(partial(forward, self._batch(size))) for size in reversed(self._sizes)
        }

    def __call__(self, batch: Batch) -> Tensor:
        rows, width = batch.block_tables.shape
        if batch.max_query_length > 1 or rows > self._sizes[-1]:
            return self._forward(batch)
        size = self._sizes[bisect_left(self._sizes, rows)]
        vectors = batch.token_ids, batch.positions, batch.cache_slots, batch.context_lengths
        self._vectors[:, :rows].copy_(torch.stack(vectors))
        self._tables[:rows, :width].copy_(batch.block_tables)
        if rows < size:
            self._vectors[:, rows:size].copy_(self._padding[:, rows:size])
            self._tables[rows:size, 0].fill_(self._spare_block)
        replay, result = self._recordings[size]
        replay()
        return result[:rows]

    def _batch(self, size: int) -> Batch:
        token_ids, positions, cache_slots, context_lengths = self._vectors[:, :size].unbind()
        return Batch(
            token_ids=token_ids,
            positions=positions,
            cache_slots=cache_slots,
            query_starts=self._query_starts[: size + 1],
            context_lengths=context_lengths,
            block_tables=self._tables[:size],
            max_query_length=1,
            max_context_length=self._max_context_length,
        )
