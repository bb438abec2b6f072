"""Hands a transformers model's matrix products to the CPU kernels."""

from functools import partial

from torch import nn
from transformers.activations import GELUActivation

from shardline_shards.backends.base import Activation, AnyBackend
from shardline_shards.models.transformers_backend.modules import Rowwise


def use_kernels(body: nn.Module, backend: AnyBackend) -> int:
    """Return the bytes that the backend now holds."""
    held = 0
    for parent in list(body.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is nn.Linear:
                bias = None if child.bias is None else child.bias.data
                matrix = backend.matrix(child.weight.data, bias)
                product = partial(backend.linear, matrix=matrix, activation=_take_gelu(parent))
                setattr(parent, name, Rowwise(product, backend))
                held += backend.matrix_bytes(matrix)
    return held


def _take_gelu(parent: nn.Module) -> Activation | None:
    """BERT and its kin have a module that is just a product and a GELU, which the kernel fuses."""
    parts = dict(parent.named_children())
    if parts.keys() != {"dense", "intermediate_act_fn"}:
        return None
    if type(parts["intermediate_act_fn"]) is not GELUActivation:
        return None
    parent.intermediate_act_fn = nn.Identity()
    return "gelu"
