"""What the operations of a mixture of experts take and give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from shardline_checkpoint.activations import Activation
from shardline_checkpoint.routing import Routing


@dataclass(frozen=True)
class Router:
    """Tensors are float32 [experts], on the device."""

    matrix: Any  # the backend's, which gives a logit for each expert
    routing: Routing
    correction: Tensor | None = None  # added to the scores to choose by, and not to the weights
    scales: Tensor | None = None  # a last factor of each expert's weight


class Routes(NamedTuple):
    """[rows, chosen] each. A number that no expert has adds nothing."""

    experts: Tensor  # int32
    weights: Tensor  # float32


@dataclass(frozen=True)
class Experts:
    """MLPs of one shape, as the backend's matrices. Each may have layouts of its own."""

    ups: Sequence[Any]
    downs: Sequence[Any]
    activation: Activation
    scales_inputs: bool = False  # a weight multiplies an expert's input instead of its result
    # For a backend that gathers: the downs' inputs, from the ups' results for so many choices.
    gather: Callable[[Tensor, int], Tensor] | None = None
