"""What a backend is told of a recurrent layer. Gated delta-net and Mamba-2 differ only in data.

A token's row of inputs is `[gates | queries | keys | values | steps | strengths]`. The queries,
keys and values first pass through a causal convolution and a SiLU. Each head then updates its
state, a [key_size, value_size] matrix:

    step   = clamp(softplus(step + step_bias))
    state *= exp(rate * step)
    state += outer(key, step * value)                              in Mamba-2
    state += outer(key, sigmoid(strength) * (value - key @ state)) by the delta rule
    result = query @ state + skip * value

The delta rule gives each key a length of 1, and each query one of key_size ** -0.5. Mamba-2 has
no strengths, and calls the queries C, the keys B and the values x.
"""

from dataclasses import dataclass
from math import inf

from torch import Tensor

LENGTH_EPS = 1e-6  # added to the squared length of a query or a key


@dataclass(frozen=True, kw_only=True)
class Recurrence:
    """This rank's part of one layer. Tensors are float32, contiguous and on the device."""

    delta_rule: bool
    heads: int
    groups: int  # of neighbouring heads, which share a query and a key
    key_size: int
    value_size: int
    filter: Tensor  # [taps, channels]; the last tap weighs the token itself
    filter_bias: Tensor  # [channels]
    rate: Tensor  # [heads], negative
    step_bias: Tensor  # [heads]
    skip: Tensor  # [heads]
    step_limits: tuple[float, float] = (0.0, inf)

    @property
    def width(self) -> int:
        """Of the gates, of the values and of the result."""
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.groups * self.key_size + self.width

    @property
    def inputs(self) -> int:
        return self.width + self.channels + self.heads * (2 if self.delta_rule else 1)

    @property
    def state_shapes(self) -> tuple[tuple[int, int], tuple[int, int, int]]:
        """The convolution's last inputs, and the heads' states, each in a backend's own order."""
        tail = len(self.filter) - 1, self.channels
        return tail, (self.heads, self.key_size, self.value_size)


@dataclass(frozen=True, kw_only=True)
class GatedNorm:
    """An RMS norm over each group of columns, times the SiLU of a gate."""

    weight: Tensor  # float32 [this rank's columns], on the device
    eps: float
    group_size: int  # of a whole group
    gate_first: bool  # the gate applies before the norm, not after it
    # Where ranks outnumber the groups, this rank's columns are in that one of so many.
    group: int = 0
    groups: int = 1
