"""Writes an adapter with random weights, as peft would save it."""

import json
from collections.abc import Collection
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from shardline_checkpoint.adapters.peft_config import CONFIG
from shardline_checkpoint.adapters.saved import WEIGHTS
from shardline_checkpoint.adapters.targets import HEAD, targets_of
from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.resolve import resolve


def write_adapter(
    folder: Path,
    model_folder: Path,
    rank: int = 16,
    seed: int = 0,
    modules: Collection[str] = (),
    size: float = 0.02,
) -> Path:
    """On the modules with these last names, or on every linear layer but the head.

    `size` is the standard deviation of its weights.
    """
    spec = resolve(ModelConfig(folder=model_folder)).spec
    assert spec is not None
    random, tensors, adapted = np.random.default_rng(seed), {}, set()
    for name, (outputs, inputs) in targets_of(spec).items():
        last = name.rpartition(".")[2]
        if last in modules if modules else name != HEAD:
            adapted.add(last)
            path = f"base_model.model.{name if name == HEAD else f'model.{name}'}"
            for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = random.standard_normal(shape, np.float32)
                tensors[f"{path}.lora_{half}.weight"] = values * size
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(adapted)}
    (folder / CONFIG).write_text(json.dumps(config))
    return folder
