"""Turns a model's `tp_plan` into each rank's slice of each linear layer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from transformers.pytorch_utils import Conv1D

from shardline_checkpoint.split import scaled, split, split_heads

_KEYS_AND_VALUES = ("k_proj", "v_proj", "key", "value")
# transformers' marks of a mixture whose experts are plain gated MLPs, and their values there.
_PLAIN_EXPERTS = {
    "has_gate": True,
    "has_bias": False,
    "is_transposed": False,
    "is_concatenated": True,
}


@dataclass(frozen=True)
class Cut:
    """A layer is cut by rows or by columns. A `paired` one keeps its partner's share: rows are
    not gathered, and columns get an input that is already cut."""

    axis: Literal["rows", "columns"]
    shares: list[range]  # of every rank
    paired: bool


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """Outputs and inputs, if the module is a plain linear layer."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    return (module.out_features, module.in_features) if type(module) is nn.Linear else None


def has_plain_experts(module: Any) -> bool:
    return (
        all(getattr(module, mark, None) is value for mark, value in _PLAIN_EXPERTS.items())
        and not getattr(module, "has_post_expert_norm", False)
        and module._apply_gate.__name__ == "_default_apply_gate"
        and "SiLU" in type(module.act_fn).__name__
    )


def plan_cuts(model: Any, ranks: int, group_size: int) -> dict[str, Cut]:
    cuts: dict[str, Cut] = {}
    for prefix, parent in model.named_modules():
        by_rows, by_columns, paired = {}, {}, True
        for child, module in parent.named_children():
            name = f"{prefix}.{child}".lstrip(".")
            style = model.tp_plan.get(re.sub(r"\.\d+\.", ".*.", name), "")
            if (shape := linear_shape(module)) is None:
                continue
            if "colwise" in style:
                by_rows[name] = shape[0]
            elif "rowwise" in style:
                by_columns[name] = shape[1]
            else:
                continue
            paired &= style in ("colwise", "rowwise")
        widths = by_rows | by_columns
        shares = {name: split(width, ranks, group_size) for name, width in widths.items()}
        paired &= bool(by_rows and by_columns)
        if paired and "Attention" in type(parent).__name__:
            by_heads = _by_heads(widths, model.config, ranks, group_size)
            shares, paired = by_heads or shares, by_heads is not None
        else:
            paired &= len(set(widths.values())) == 1
        for name in widths:
            cuts[name] = Cut("rows" if name in by_rows else "columns", shares[name], paired)
    return cuts


def _by_heads(
    widths: Mapping[str, int], config: Any, ranks: int, group_size: int
) -> dict[str, list[range]] | None:
    heads = config.num_attention_heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    *_, out_width = widths.values()
    shares = split_heads(heads, kv_heads, out_width // heads, ranks, group_size)
    cuts = {}
    for name, width in widths.items():
        shared = name.rpartition(".")[2] in _KEYS_AND_VALUES
        size, spare = divmod(width, kv_heads if shared else heads)
        if spare:
            return None
        cuts[name] = [scaled(share.kv_heads if shared else share.heads, size) for share in shares]
    return cuts
