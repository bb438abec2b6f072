"""adapter_config.json: the rank and the scale of each module, and what cannot be served."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.options import Options, read_json

CONFIG = "adapter_config.json"

_MERGE = "Merge the adapter into its base with peft's merge_and_unload, and serve that"
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "lora_bias": "a bias on lora_B",
    "modules_to_save": "a wholly trained module",
    "trainable_token_indices": "a trained token",
    "layer_replication": "repeating layers",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "target_parameters": "an adapter on experts or other bare parameters",
}
# They say how it was trained, or which modules it has, which its tensors say too.
_INERT = (
    *("base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "megatron_config", "megatron_core", "ensure_weight_tying"),
    *("qalora_group_size", "eva_config", "loftq_config", "corda_config", "astra_config"),
    "lora_ga_config",
)
# The others, such as PiSSA and LoftQ, move a part of the base's weights into the adapter.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftConfig:
    def __init__(self, folder: Path) -> None:
        if not (folder / CONFIG).is_file():
            raise SetupError(f"{folder} has no {CONFIG}. Give a folder that peft has saved.")
        options = Options(read_json(folder / CONFIG), CONFIG)
        self._rank = options.get("r", int, 8)
        self._alpha = options.get("lora_alpha", float, 8.0)
        self._ranks = _pattern(options, "rank_pattern", int)
        self._alphas = _pattern(options, "alpha_pattern", float)
        self._stabilised = options.get("use_rslora", bool, False)
        _refuse_variants(options)

    def rank(self, module: str) -> int:
        """`module` is its whole path in the base model."""
        return int(_look_up(self._ranks, module, self._rank))

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), _look_up(self._alphas, module, self._alpha)
        return alpha / (math.sqrt(rank) if self._stabilised else rank)


def _refuse_variants(options: Options) -> None:
    if options.get("peft_type", str) != "LORA":
        options.refuse("peft_type", f"only LORA is supported. {_MERGE}")
    if options.get("task_type", str, "CAUSAL_LM") != "CAUSAL_LM":
        options.refuse("task_type", "only CAUSAL_LM generates text")
    if options.get("bias", str, "none") != "none":
        options.refuse("bias", f"trained biases are not supported. {_MERGE}")
    if options.raw("init_lora_weights") not in _PLAIN_STARTS:
        options.refuse(
            "init_lora_weights",
            "such an adapter belongs to changed base weights. Have peft's save_pretrained convert "
            "it, with path_initial_model_for_weight_conversion",
        )
    options.dismiss(*_INERT)
    for key, value in options.unread().items():
        if value:
            options.refuse(key, f"{_UNSUPPORTED.get(key, 'that')} is not supported. {_MERGE}")


def _pattern(options: Options, key: str, kind: type[Any]) -> dict[re.Pattern[str], float]:
    entries = Options(options.get(key, dict, {}), f"`{key}` in {CONFIG}")
    try:
        return {re.compile(rf"(.*\.)?({each})"): entries.get(each, kind) for each in entries.values}
    except re.error as error:
        options.refuse(key, f"its keys must be regular expressions ({error.msg})")


def _look_up(pattern: Mapping[re.Pattern[str], float], module: str, default: float) -> float:
    return next((value for key, value in pattern.items() if key.fullmatch(module)), default)
