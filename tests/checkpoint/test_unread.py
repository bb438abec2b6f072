"""No option that transformers' code for a native family reads is ignored."""

import importlib
import inspect
import json
import re
from contextlib import suppress
from dataclasses import fields

import pytest
from transformers import CONFIG_MAPPING, masking_utils, modeling_rope_utils

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.families.vendors import FAMILIES
from shardline_checkpoint.resolve import resolve

READ = re.compile(r'(?:config\.|attr\((?:self\.)?config, ")(\w+)\b(?!\()')
TOWERS = re.compile(
    "Vision|Audio|Multi[Mm]odal|(?<!T5For)ConditionalGeneration|Unfold|Clippable|Gemma4Pre"
)
# Of the classes that hold a text model beside a tower, and a word in a comment.
NOT_OPTIONS = {"text_config", "vision_config", "audio_config", "token_type_ids", "json"}


def text_code(kind):
    module = importlib.import_module(kind.__module__.replace("configuration_", "modeling_"))
    own = (each for each in vars(module).values() if inspect.getmodule(each) is module)
    parts = (each for each in own if hasattr(each, "__name__") and not TOWERS.search(each.__name__))
    return "".join(map(inspect.getsource, parts))


@pytest.mark.parametrize("family", sorted(set(FAMILIES) & set(CONFIG_MAPPING)))
def test_each_is_read_or_refused(tmp_path, family):
    kind = CONFIG_MAPPING[family]
    code = text_code(kind) + inspect.getsource(masking_utils)
    if family not in ("gpt2", "nemotron_h", "t5"):  # which have no rotary embedding
        code += inspect.getsource(modeling_rope_utils)
    keys = {field.name for field in fields(kind)} | kind.attribute_map.keys()
    keys |= set(READ.findall(code))
    sound = {"model_type": family} | ({"head_dim": 128} if family == "glm4_moe" else {})
    ignored = []
    for key in keys - NOT_OPTIONS:
        (tmp_path / "config.json").write_text(
            json.dumps(sound | {key: 64} | {"model_type": family})
        )
        with suppress(SetupError):
            ignored += resolve(ModelConfig(folder=tmp_path, impl="native")).spec.ignored_options
    assert len(keys) > 20
    assert ignored == []
