"""Checkpoints in the shapes in which they are published: wrapped, and at their real size."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.model_layout import Layout
from tests.checkpoints import NATIVE_FAMILIES, edit_config, oracle, randomize, tiny_config
from tests.shards.models.harness import Group, assert_close, expected_logits

PUBLISHED = Path(__file__).parents[3] / "../shared/published/configs"
SPARSE = ["deepseek-ai--DeepSeek-V3.2", "zai-org--GLM-5-FP8"]
SERVED = [
    "Llama-4-Scout-FP8-dynamic",
    "Qwen--Qwen3-30B-A3B",
    "Qwen--Qwen3-32B-FP8",
    "Qwen--Qwen3-VL-2B-Instruct",
    "Qwen--Qwen3.5-27B",
    "Qwen--Qwen3.5-35B-A3B",
    "deepseek-ai--DeepSeek-V3",
    "google--gemma-4-26B-A4B",
    "meta-llama--Llama-4-Scout-17B-16E-Instruct",
    "meta-llama--Meta-Llama-3.1-70B",
    "nvidia--Llama-3.1-70B-Instruct-FP8",
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "nvidia--Qwen3.6-35B-A3B-NVFP4",
    "openai--gpt-oss-20b",
]
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_LAYERS = {**_TOWER, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN = {**_TOWER, "depth": 1, "num_heads": 1, "out_hidden_size": 256}
WRAPPERS = {  # the family that it holds, and a small tower
    "gemma3": ("gemma3_text", _LAYERS),
    "gemma4": ("gemma4_text", {**_LAYERS, "num_key_value_heads": 1, "position_embedding_size": 8}),
    "llama4": ("llama4_text", {**_LAYERS, "projector_input_dim": 16, "projector_output_dim": 16}),
    "mistral3": ("ministral3", {**_LAYERS, "image_size": 32}),
    "qwen3_5": ("qwen3_5_text", _QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN),
    "qwen3_vl": ("qwen3_vl_text", _QWEN),
}


def published(name, folder):
    if not PUBLISHED.is_dir():
        pytest.skip("the published configs are not here")
    shutil.copy(PUBLISHED / f"{name}.json", folder / "config.json")
    return ModelConfig(folder=folder)


@pytest.mark.parametrize("name", SERVED)
def test_a_published_config_has_as_many_weights_as_transformers_gives_it(tmp_path, name):
    config = published(name, tmp_path)
    facts = describe_model(config, 2)
    assert facts.spec.ignored_options == ()
    projections = Layout(facts.spec, 0, 1).projections()
    ours = {
        piece.name: piece.outputs * each.inputs for each in projections for piece in each.pieces
    }

    edit_config(tmp_path, without=["quantization_config", "auto_map"])
    theirs = AutoConfig.from_pretrained(tmp_path)
    text = theirs.get_text_config()
    text.tie_word_embeddings = getattr(theirs, "tie_word_embeddings", text.tie_word_embeddings)
    builder = AutoModelForImageTextToText if "VL" in name else AutoModelForCausalLM
    with torch.device("meta"):
        model = builder.from_config(theirs if "VL" in name else text)
    count = sum(
        tensor.numel()
        for key, tensor in model.named_parameters()
        if tensor.ndim > 1 and not re.search("visual|conv1d|bias|kv_b_proj", key)
    )
    assert sum(ours.values()) == count  # a latent's `kv_b_proj` is rearranged as it loads


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_attention_is_refused_from_its_config(tmp_path, name):
    with pytest.raises(SetupError, match="sparse pattern"):
        describe_model(published(name, tmp_path), 1)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_text_half_of_a_model_with_a_vision_tower(tmp_path, wrapper, original_names):
    family, tower = WRAPPERS[wrapper]
    options = {"num_key_value_heads": 2, "intermediate_size": 320} if "vl" in family else {}
    text = json.loads(tiny_config(family, **options).to_json_string(use_diff=False))
    config = AutoConfig.for_model(wrapper, text_config=text, vision_config=dict(tower))
    model = randomize(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained(tmp_path, save_original_format=original_names)
    assert_close(Group(tmp_path, 2).logits(), expected_logits(model))


@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_tensors_may_have_the_names_that_transformers_gives_them_in_memory(tiny, tmp_path, family):
    """It saves under the publisher's names by default, which is what the other tests read."""
    folder, expected = tiny(family)
    oracle(folder).save_pretrained(tmp_path, save_original_format=False)
    assert_close(Group(tmp_path, 1, "cpu").logits(), expected)
