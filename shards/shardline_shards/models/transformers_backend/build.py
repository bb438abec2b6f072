"""Has transformers build a model over the checkpoint's mapped files."""

import inspect
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.utils import logging

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.families.rope import with_scaling
from shardline_checkpoint.options import Options
from shardline_checkpoint.resolve import Resolved, rope_override
from shardline_shards.models.transformers_backend import attention
from shardline_shards.models.transformers_backend.attention import Unsupported
from shardline_shards.models.transformers_backend.placeholders import (
    Placeholders,
    is_placeholder,
    with_placeholders,
)
from shardline_shards.weights.leftovers import significant
from shardline_shards.weights.pretrained import from_pretrained
from shardline_shards.weights.tensors import (
    CheckpointTensors,
    mismatch,
    refuse_leftovers,
    saved_tensors,
)


def build(
    config: ModelConfig, resolved: Resolved, tensors: CheckpointTensors
) -> tuple[Any, Placeholders]:
    """Asked for the type that they are stored in, transformers leaves the weights on disk."""
    attention.register()
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # its report on the weights would bury ours
    settings, state, placeholders = read_settings(config), None, Placeholders()
    kind: Any = AutoModelForCausalLM
    load = partial(from_pretrained, kind, config.folder)
    vars(settings).pop("quantization_config", None)  # the loader reads such matrices
    if resolved.format.saved:
        with torch.device("meta"):
            skeleton = kind.from_config(settings, trust_remote_code=config.trust_remote_code)
        saved = saved_tensors(config.folder)[0]
        state, placeholders = with_placeholders(skeleton, saved, resolved.format)
        load = partial(type(skeleton).from_pretrained, None, state_dict=state)
    floats = {name: t for name, t in (state or {}).items() if not is_placeholder(t)}
    loaded: Any = load(
        config=settings,
        dtype=(CheckpointTensors.of(floats) if state else tensors).float_type(),
        attn_implementation=attention.NAME,
        trust_remote_code=config.trust_remote_code,
        weights_only=True,
        ignore_mismatched_sizes=True,  # reported below, in one line
        output_loading_info=True,
    )
    model, report = loaded
    if report["missing_keys"]:
        raise mismatch(f"it has no tensor {min(report['missing_keys'])}")
    if report["mismatched_keys"]:
        name, found, expected = min(report["mismatched_keys"])
        raise mismatch(f"{name} has shape {list(found)} instead of {list(expected)}")
    refuse_leftovers(significant(report["unexpected_keys"], tensors, resolved.format))
    return model, placeholders


def read_settings(config: ModelConfig) -> Any:
    known = Options.read(config.folder).get("model_type", str) in CONFIG_MAPPING
    if not known and not _brings_its_own_code(config):
        raise Unsupported("this release of transformers does not know it")
    settings = AutoConfig.from_pretrained(config.folder, trust_remote_code=config.trust_remote_code)
    if type(settings) in MODEL_FOR_CAUSAL_LM_MAPPING:
        source = inspect.getmodule(MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)])
        if known and not hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
            raise Unsupported(attention.NOT_USED)
    elif not _brings_its_own_code(config):
        raise Unsupported("it is not a causal language model")
    kinds = set(getattr(settings, "layer_types", None) or ())
    if other := kinds - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has layers of type {min(other)}")
    if override := rope_override(config):
        if not getattr(settings, "rope_parameters", None):
            raise Unsupported("it has no rotary embedding. Leave out --rope-scaling")
        settings.rope_parameters = with_scaling(settings.rope_parameters, override)
    return settings


def _brings_its_own_code(config: ModelConfig) -> bool:
    """Whether the checkpoint brings its own code, which may run only with the operator's leave."""
    if "AutoModelForCausalLM" not in Options.read(config.folder).get("auto_map", dict, {}):
        return False
    if not config.trust_remote_code:
        raise SetupError(
            "This model is defined by Python code in its checkpoint. Read that code, and pass "
            "--trust-remote-code to run it."
        )
    return True
