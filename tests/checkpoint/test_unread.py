"""No option that transformers' code for a native family reads is ignored."""

import inspect
import json
import re
from contextlib import suppress
from dataclasses import fields

import pytest
from transformers import AutoConfig, masking_utils, modeling_rope_utils
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.families.vendors import FAMILIES
from shardline_checkpoint.resolve import resolve

READ = re.compile(r'(?:config\.|attr\((?:self\.)?config, ")(\w+)\b(?!\()')
# Of Gemma 3's class for images, which shares the text model's module, and a word in a comment.
NOT_OPTIONS = {"text_config", "vision_config", "mm_tokens_per_image", "token_type_ids", "json"}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_is_read_or_refused(tmp_path, family):
    kind = type(AutoConfig.for_model(family))
    modules = (
        inspect.getmodule(MODEL_FOR_CAUSAL_LM_MAPPING[kind]),
        masking_utils,
        modeling_rope_utils,
    )
    if family == "gpt2":  # it has no rotary embedding
        modules = modules[:-1]
    keys = {field.name for field in fields(kind)} | kind.attribute_map.keys()
    keys |= {key for module in modules for key in READ.findall(inspect.getsource(module))}
    ignored = []
    for key in keys - NOT_OPTIONS:
        (tmp_path / "config.json").write_text(json.dumps({key: 64, "model_type": family}))
        with suppress(SetupError):
            ignored += resolve(ModelConfig(folder=tmp_path)).spec.ignored_options
    assert len(keys) > 20
    assert ignored == []
