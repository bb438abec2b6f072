"""A mixture saved as transformers holds it in memory, with all its experts in two tensors."""

from shardline_checkpoint.families.spec import DecoderSpec, Names
from shardline_shards.weights.tensors import CheckpointTensors, Index

# The same in every family, whatever names it was first published under.
_UP, _DOWN, _ROUTER = "mlp.experts.gate_up_proj", "mlp.experts.down_proj", Names().router


def separate_experts(tensors: CheckpointTensors, spec: DecoderSpec) -> None:
    """Give each expert's matrices the names that the family's weight map has for them."""
    names, width = spec.names, spec.width
    for i, layer in enumerate(spec.layers):
        prefix, inner = f"{names.layers}.{i}.", layer.mlp_width
        if layer.experts is None or prefix + _UP not in tensors:
            continue
        count = layer.experts.count
        ups: dict[str, Index] = {
            f"{prefix}{name.format(expert)}.weight": (expert, slice(j * inner, (j + 1) * inner))
            for expert in range(count)
            for j, name in enumerate(names.expert_up)
        }
        downs: dict[str, Index] = {
            f"{prefix}{names.expert_down.format(expert)}.weight": (expert,)
            for expert in range(count)
        }
        tensors.divide(prefix + _UP, (count, 2 * inner, width), ups)
        tensors.divide(prefix + _DOWN, (count, width, inner), downs)
        router = {f"{prefix}{names.router}.weight": ()}
        tensors.divide(f"{prefix}{_ROUTER}.weight", (count, width), router)
