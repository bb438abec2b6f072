"""A random weight in each layout that a format maps onto, and in mixtures of them."""

import torch

from shardline_shards.backends.packed import stack
from shardline_shards.backends.samples import LAYOUTS, random_packed

# Matrices of several parts. None is unquantised.
MIXTURES = {
    "q4_k+q6_k": ("q4_k", "q4_k", "q6_k"),
    "awq+floats": ("awq", None, "awq"),
    "three-orders": ("gptq-desc-act",) * 3,
}
VARIANTS = [*LAYOUTS, *MIXTURES]


def random_weight(variant, rows, inputs):
    """Any shape will do. Products with unit normal inputs are of the order of 1."""
    if variant is None:
        return torch.randn(rows, inputs) * inputs**-0.5
    if variant in MIXTURES:
        heights = (rows - 2 * (rows // 4), rows // 4, rows // 4)
        pieces = zip(MIXTURES[variant], heights, strict=True)
        return stack([random_weight(name, height, inputs) for name, height in pieces])
    return random_packed(LAYOUTS[variant], rows, inputs)
