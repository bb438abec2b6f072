"""Random draws that depend on the seed, the position and the weights alone.

A draw is two races: among the groups of the vocabulary, then within the winner. A runner's speed
is its weight over an exponential variate, so it wins in proportion to its weight. That takes a few
hundred variates rather than one a token. Unlike a search of the running sum, it seldom changes its
answer when rounding moves the weights, as it may with the batch on a GPU.
"""

import numpy as np
from torch import Tensor

from shardline_shards.backends.reductions import Reductions
from shardline_shards.hardware.base import Array, Hardware
from shardline_shards.sampling.groups import GROUP, grouped, members

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def draw(
    hardware: Hardware, reductions: Reductions, weights: Tensor, seeds: Array, positions: Array
) -> Tensor:
    """[rows, 1]: a token for each row of `weights`, which are whole groups."""
    masses = reductions.total(grouped(weights))
    variates = hardware.upload(exponentials(seeds, positions, GROUP + masses.shape[-1]))
    group = hardware.argmax(masses / variates[:, GROUP:])
    member = hardware.argmax(members(weights, group) / variates[:, :GROUP])
    return group * GROUP + member


def exponentials(seeds: Array, positions: Array, count: int) -> Array:
    """float32 [rows, count], positive and finite. Made on the host, so every device agrees."""
    streams = _splitmix(_splitmix(seeds, np.zeros_like(seeds)), positions.astype(np.uint64))
    bits = _splitmix(streams[:, None], np.arange(count, dtype=np.uint64))
    uniforms = ((bits >> 12).view(np.int64) + 0.5) * 2.0**-52
    # Processors may differ in this logarithm's last bit, which turns about one race in 10**16.
    variates: Array = -np.log(uniforms).astype(np.float32)
    return variates


def _splitmix(state: Array, index: Array) -> Array:
    """Output number `index` of a SplitMix64 generator that starts from `state`."""
    x = state + (index + 1) * _GOLDEN_GAMMA
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    mixed: Array = x ^ (x >> 31)
    return mixed
