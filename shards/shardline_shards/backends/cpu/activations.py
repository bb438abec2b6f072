"""An activation, as the kernels take it."""

from shardline_checkpoint.activations import Activation, ClampedSwiglu
from shardline_shards import _kernels


def describe_activation(activation: Activation | None) -> _kernels.Activation:
    if isinstance(activation, ClampedSwiglu):
        function = _kernels.Function.clamped_swiglu
        return _kernels.Activation(function, activation.alpha, activation.limit)
    return _kernels.Activation(_kernels.Function[activation or "none"], 0.0, 0.0)
