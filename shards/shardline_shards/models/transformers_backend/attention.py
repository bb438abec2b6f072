"""Our side of transformers' attention interface."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from shardline_shards.backends.base import AnyBackend, Attention
from shardline_shards.inputs.batch import Batch

NAME = "shardline"
TRIAL_SEQUENCES = 2
NOT_USED = "it does not use transformers' attention interface"
NO_PLAN = "transformers has no plan for sharding it. Use --num-shard 1"
# What a model may ask of attention that no backend does.
_UNSUPPORTED = {
    "s_aux": "sinks",
    "sinks": "sinks",
    "position_bias": "a position bias",
    "indices": "a sparse pattern",
    "block_indices": "a sparse pattern",
}


class Unsupported(Exception):
    """Why a model cannot work here, as a clause."""


@dataclass(frozen=True)
class _Mask:
    """Stands for a causal mask. A model that computes with its mask fails on this, as it should."""

    window: int | None


@dataclass
class Step:
    """One forward pass. The nth call to attend uses the nth cache, and is the nth of `calls`.

    A trial starts with neither, and adds them as it goes, with caches of `TRIAL_SEQUENCES` blocks.
    """

    backend: AnyBackend
    batch: Batch
    caches: list[Any]
    calls: list[Attention]
    layer: int = -1

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        self.layer += 1
        if self.layer == len(self.calls):
            shape = (TRIAL_SEQUENCES, attention.kv_heads, attention.head_size)
            self.caches.append(self.backend.cache(*shape))
            self.calls.append(attention)
        return self.backend.attend(qkv, self.caches[self.layer], self.batch, self.calls[self.layer])


class Link:
    """Leads from a model's modules to its current step. Not every model passes arguments down."""

    step: Step

    def __init__(self, model: Any) -> None:
        for module in model.modules():
            module.shardline_link = self


def register() -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)


def _mask(*, local_size: int | None = None, **_: object) -> _Mask:
    return _Mask(local_size)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size], already rotated, and gives [1, tokens, heads, size]."""
    if not isinstance(attention_mask, _Mask) or not getattr(module, "is_causal", True):
        raise Unsupported("its attention is not plainly causal")
    for name, feature in _UNSUPPORTED.items():
        if others.get(name) is not None:
            raise Unsupported(f"its attention has {feature}")
    size = max(query.shape[-1], value.shape[-1])  # they differ in latent attention
    parts = [functional.pad(part, (0, size - part.shape[-1])) for part in (query, key, value)]
    qkv = torch.cat([part.squeeze(0).transpose(0, 1) for part in parts], dim=1).flatten(1)
    attention = Attention(
        heads=query.shape[1],
        kv_heads=key.shape[1],
        head_size=size,
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=attention_mask.window,
        soft_cap=softcap,
    )
    step: Step = module.shardline_link.step
    result = step.attend(qkv.to(step.backend.activation_dtype), attention)
    heads = result.view(1, len(qkv), attention.heads, size).narrow(-1, 0, value.shape[-1])
    return heads.contiguous(), None
