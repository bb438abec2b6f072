"""Tries a model with no weights, so that one which cannot work is refused before its download."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.errors import SetupError, first_line
from shardline_checkpoint.resolve import cannot_serve, resolve
from shardline_shards.backends.base import Attention
from shardline_shards.models.transformers_backend import attention
from shardline_shards.models.transformers_backend.attention import NO_PLAN, Link, Unsupported
from shardline_shards.models.transformers_backend.build import read_settings


class _EmptyStep:
    """A step whose attention has the right shape and no values."""

    activation_dtype = torch.float32

    def __init__(self) -> None:
        self.backend = self
        self.calls = 0

    def attend(self, qkv: Tensor, attention: Attention) -> Tensor:
        self.calls += 1
        return qkv.new_empty(len(qkv), attention.heads * attention.head_size)


def check(config: ModelConfig, world_size: int) -> None:
    family = resolve(config).family
    try:
        settings = read_settings(config)
        if world_size > 1 and not settings.base_model_tp_plan:
            raise Unsupported(NO_PLAN)
        _run_empty(settings, config.trust_remote_code)
    except Unsupported as reason:
        raise cannot_serve(family, str(reason)) from None
    except SetupError:
        raise
    except Exception as error:  # a checkpoint's own code can raise anything
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise cannot_serve(family, f"it fails in transformers ({cause})") from None


def _run_empty(settings: Any, trust_remote_code: bool) -> None:
    attention.register()
    with torch.device("meta"), torch.inference_mode():
        model = AutoModelForCausalLM.from_config(
            settings, attn_implementation=attention.NAME, trust_remote_code=trust_remote_code
        )
        Link(model).step = step = _EmptyStep()  # type: ignore[assignment]
        ids = torch.zeros(1, 2, dtype=torch.long)
        try:
            # With no mask, transformers would read the positions to look for packed sequences.
            model.get_decoder()(
                input_ids=ids, position_ids=ids, attention_mask=ids + 1, use_cache=False
            )
        except Unsupported:
            raise
        except Exception:  # its code needs real values from here on, so a shard's trial decides
            return
    if not step.calls:
        raise Unsupported(attention.NOT_USED)
