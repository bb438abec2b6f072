"""Tensors that a checkpoint may hold although the model does not need them."""

from collections.abc import Iterable, Iterator

from shardline_checkpoint.families.spec import DecoderSpec
from shardline_checkpoint.formats.base import WeightFormat
from shardline_shards.weights.tensors import CheckpointTensors

# For kernels that quantise activations or the cache with scales fixed by calibration.
_CALIBRATION = (
    *(".input_scale", ".input_zero_point", ".input_global_scale", ".activation_scale"),
    *(".output_scale", ".output_zero_point", ".prob_output_scale", ".kv_scale"),
    *(f".{part}_{kind}" for part in "qkv" for kind in ("scale", "zero_point")),
    *(".k_proj.k_bias", ".v_proj.v_bias"),
)
# AutoGPTQ gives every matrix a bias, and compressed-tensors once gave each a zero point.
_HARMLESS_IF_ZERO = (".bias", ".weight_zero_point")


def in_layers(names: Iterable[str], spec: DecoderSpec) -> list[str]:
    """Leaves out a tower's tensors, and those that the family is known to save in vain."""
    prefix = tuple(f"{stack.names.layers}." for stack in (spec, spec.encoder) if stack)
    return [name for name in names if name.startswith(prefix) and not name.startswith(spec.unused)]


def significant(
    names: Iterable[str], tensors: CheckpointTensors, form: WeightFormat
) -> Iterator[str]:
    """Those of the unused tensors that would have changed the model."""
    for name in names:
        may_be_zero = form.saved and name.endswith(_HARMLESS_IF_ZERO) and name in tensors
        zero = may_be_zero and not tensors.view(name).float().any()
        if not (zero or name.endswith(_CALIBRATION)):
            yield name
