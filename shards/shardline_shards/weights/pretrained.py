"""transformers' `from_pretrained`, held to what a checkpoint's index says."""

from pathlib import Path
from typing import Any

import torch

from shardline_shards.weights.tensors import saved_tensors


def from_pretrained(
    auto: Any, folder: Path, config: Any, trust_remote_code: bool, **options: Any
) -> Any:
    """`auto` is one of its Auto classes. Left to itself, it takes a tensor's last copy."""
    sources, stale = saved_tensors(folder)
    trust = {"trust_remote_code": trust_remote_code}
    if not stale:
        return auto.from_pretrained(folder, config=config, **trust, **options)
    with torch.device("meta"):
        kind = type(auto.from_config(config, **trust))
    tensors = {name: source() for name, source in sources.items()}
    return kind.from_pretrained(None, config=config, state_dict=tensors, **options)
