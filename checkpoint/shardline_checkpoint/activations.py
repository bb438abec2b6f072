"""The functions that may follow a product. A gated product gives `activation(gate) * up`."""

from dataclasses import dataclass
from typing import Literal

ActivationName = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid"]


@dataclass(frozen=True)
class ClampedSwiglu:
    """`gate * sigmoid(alpha * gate) * (up + 1)`, with gate <= limit and |up| <= limit."""

    alpha: float
    limit: float


Activation = ActivationName | ClampedSwiglu
