"""The input of one forward pass."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of several sequences laid end to end, and where their context is cached.

    Every tensor is int32, contiguous, and on the backend's device.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], within each token's own sequence
    cache_slots: Tensor  # [tokens]: block * block_size + offset, where its key and value go
    query_starts: Tensor  # [sequences + 1]: where each sequence's tokens begin, then the total
    context_lengths: Tensor  # [sequences], counting the tokens of this step
    block_tables: Tensor  # [sequences, width]; entries past a sequence's context are arbitrary
    max_query_length: int  # 1 in a step that only decodes
    max_context_length: int  # an upper bound on context_lengths
