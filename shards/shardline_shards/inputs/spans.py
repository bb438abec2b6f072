"""A batch written out by hand, for the checks that run a model with no scheduler."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch

from shardline_shards.inputs.batch import Batch


def batch_of(
    spans: Sequence[range], tables: list[list[int]], block_size: int, device: torch.device
) -> Batch:
    """Those positions of each sequence, which has those blocks. Every token's id is 0."""
    tensor = partial(torch.tensor, dtype=torch.int32, device=device)
    tokens = [(table, p) for table, span in zip(tables, spans, strict=True) for p in span]
    return Batch(
        token_ids=tensor([0] * len(tokens)),
        positions=tensor([p for _, p in tokens]),
        cache_slots=tensor([t[p // block_size] * block_size + p % block_size for t, p in tokens]),
        query_starts=tensor([0, *accumulate(map(len, spans))]),
        context_lengths=tensor([span.stop for span in spans]),
        block_tables=tensor(tables),
        max_query_length=max(map(len, spans)),
        max_context_length=max(span.stop for span in spans),
    )
