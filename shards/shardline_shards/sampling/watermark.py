"""The watermark of Kirchenbauer et al. (arXiv 2301.10226), with the key that TGI uses.

The last token seeds a shuffle of the vocabulary, whose first share is green. The shuffle is made
on the host, so every device marks alike and a detector needs no GPU.
"""

import numpy as np
import torch
from torch import Tensor

from shardline_shards.hardware.base import Array, Hardware
from shardline_shards.inputs.chunks import Points
from shardline_shards.inputs.slots import Slots
from shardline_shards.sampling.subset import Subset

KEY = 15485863


def mark(
    hardware: Hardware, slots: Slots, logits: Tensor, rows: Subset, points: Points, records: Array
) -> Tensor:
    """It may overwrite `logits`. This one stage waits for the device, to learn the last tokens."""
    vocab_size = logits.shape[-1]
    last_ids = slots.tokens_at(points.slots[rows.indices], points.positions[rows.indices]).tolist()
    biases = np.zeros((len(last_ids), vocab_size), np.float32)
    for bias, last_id, record in zip(biases, last_ids, records[rows.indices], strict=True):
        shuffle = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(KEY * last_id))
        bias[shuffle[: record["green_count"]].numpy()] = record["watermark_delta"]
    return rows.put(logits, rows.take(logits).add_(hardware.upload(biases)))
