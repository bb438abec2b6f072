import copy
import functools
import sys

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from tests.checkpoints import (
    BITSANDBYTES,
    edit_config,
    make_checkpoint,
    oracle,
    quantized_oracle,
    with_dequantized_weights,
)
from tests.shards.models.harness import BACKENDS, Group, assert_close, expected_logits

NF4 = BITSANDBYTES["bitsandbytes-nf4"]


@pytest.fixture(scope="module")
def expected(tiny):
    @functools.cache
    def logits(family, mode):
        folder, _ = tiny(family)
        quantized = quantized_oracle(folder, **BITSANDBYTES[mode])
        return expected_logits(with_dequantized_weights(folder, quantized))

    return logits


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "ranks"), [("llama", 1), ("llama", 3), ("gpt2", 2), ("phi3", 4), ("gpt_neox", 2)]
)
@pytest.mark.parametrize("mode", BITSANDBYTES)
def test_the_shard_count_does_not_change_the_weights(tiny, expected, mode, family, ranks, backend):
    folder, unquantized = tiny(family)
    found = Group(folder, ranks, backend, quantize=mode).logits()
    assert_close(found, expected(family, mode))
    assert (found[0] - unquantized[0]).abs().max() > 0.01


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_experts_are_quantised_and_their_router_is_not(tiny, impl):
    folder, _ = tiny("mixtral")
    model = oracle(folder)
    for name, parameter in model.named_parameters():
        if "_proj" in name:
            parameter.data = dequantize_4bit(*quantize_4bit(parameter.data, quant_type="nf4"))
    group = Group(folder, 2, quantize="bitsandbytes-nf4", impl=impl)
    assert_close(group.logits(), expected_logits(model))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", NF4),
        ("llama", NF4 | {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}),
        ("llama", NF4 | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp.up_proj"]}),
        ("phi3", BITSANDBYTES["bitsandbytes-fp4"] | {"bnb_4bit_use_double_quant": True}),
        ("gpt2", NF4),
        ("llama", {"load_in_8bit": True}),
        ("gpt2", {"load_in_8bit": True}),
        ("starcoder2", NF4 | {"bnb_4bit_use_double_quant": True}),
        ("starcoder2", {"load_in_8bit": True}),
    ],
)
def test_a_checkpoint_saved_quantised_loads_sharded(tiny, tmp_path, family, settings):
    folder, _ = tiny(family)
    quantized = quantized_oracle(folder, **copy.deepcopy(settings))
    quantized.save_pretrained(tmp_path)
    expected = expected_logits(with_dequantized_weights(folder, quantized))
    for ranks, backend in [(1, "reference"), (3, "reference"), (2, "cpu")]:
        assert_close(Group(tmp_path, ranks, backend).logits(), expected)


@pytest.mark.parametrize("mode", BITSANDBYTES)
def test_the_launcher_is_told_the_quantised_size(tiny, mode):
    folder, _ = tiny("qwen3_moe")
    facts = describe_model(ModelConfig(folder=folder, dtype="float16", quantize=mode), 2)
    models = Group(folder, 2, dtype="float16", quantize=mode).models
    assert facts.weight_bytes == tuple(model.weight_bytes for model in models)


@pytest.mark.parametrize(
    ("options", "ranks", "complaint"),
    [
        ({"intermediate_size": 100}, 1, "rows of layers.0.mlp.down_proj have 100 values"),
        ({"head_dim": 32}, 4, "would cut layers.0.self_attn.o_proj"),
    ],
)
def test_a_cut_inside_a_block_is_refused_and_int8_is_not(tmp_path, options, ranks, complaint):
    folder = make_checkpoint(tmp_path, **options)
    with pytest.raises(SetupError, match=complaint):
        describe_model(ModelConfig(folder=folder, quantize="bitsandbytes-nf4"), ranks)
    with pytest.raises(SetupError, match="blocks of 64"):
        Group(folder, ranks, quantize="bitsandbytes-nf4", impl="transformers")
    quantized = quantized_oracle(folder, **BITSANDBYTES["bitsandbytes"])
    expected = expected_logits(with_dequantized_weights(folder, quantized))
    assert_close(Group(folder, ranks, quantize="bitsandbytes").logits(), expected)


def test_the_flag_must_agree_with_a_saved_form(editable):
    folder, _ = editable()
    edit_config(folder, quantization_config={"quant_method": "bitsandbytes", **NF4})
    assert describe_model(ModelConfig(folder=folder), 1).quantize == "bitsandbytes-nf4"
    with pytest.raises(SetupError, match=r"saved as bitsandbytes-nf4.*Leave out --quantize"):
        describe_model(ModelConfig(folder=folder, quantize="bitsandbytes"), 1)


def test_the_config_must_agree_with_the_weights(editable, tmp_path):
    folder, _ = editable()
    quantized_oracle(folder, **NF4).save_pretrained(tmp_path)
    edit_config(folder, quantization_config={"_load_in_4bit": True, "bnb_4bit_quant_type": "nf4"})
    with pytest.raises(SetupError, match=r"not quantised, but .* says bitsandbytes-nf4. Remove"):
        Group(folder)
    for stale, says in [({"load_in_8bit": True}, "says bitsandbytes"), (None, "is missing")]:
        edit_config(tmp_path, quantization_config=stale)
        with pytest.raises(SetupError, match=f"are bitsandbytes-nf4, but .* {says}. Restore"):
            Group(tmp_path)


@pytest.mark.parametrize(
    ("mode", "ending", "damage"),
    [
        ("bitsandbytes-nf4", "weight", lambda old: old[: len(old) // 2]),
        ("bitsandbytes-nf4", "weight.absmax", lambda old: old[: len(old) // 2]),
        ("bitsandbytes-nf4", "weight.quant_state.bitsandbytes__nf4", lambda old: old[:-1]),
        ("bitsandbytes", "weight", lambda old: old.half()),
    ],
)
def test_a_damaged_quantised_matrix_is_named(tiny, tmp_path, mode, ending, damage):
    quantized_oracle(tiny("llama")[0], **BITSANDBYTES[mode]).save_pretrained(tmp_path)
    path, name = tmp_path / "model.safetensors", f"model.layers.1.mlp.down_proj.{ending}"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {name: damage(tensors[name])}, path)
    with pytest.raises(SetupError, match=r"layers.1.mlp.down_proj.weight is not as bitsandbytes"):
        Group(tmp_path)


def test_a_missing_package_is_named_before_any_download(editable, monkeypatch):
    folder, _ = editable()
    edit_config(folder, quantization_config=NF4)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(SetupError, match="pip install bitsandbytes"):
        describe_model(ModelConfig(folder=folder), 1)


def test_a_mixture_saved_with_each_expert_and_its_router_in_four_bits(editable):
    """transformers 4, whose experts and router were linear layers, saved mixtures so."""
    folder, _ = editable("mixtral")
    path, packed = folder / "model.safetensors", {}
    floats = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in [name for name in floats if ".layers." in name and floats[name].ndim == 2]:
        packed[name], state = quantize_4bit(floats[name], quant_type="nf4")
        packed |= {f"{name}.{key}": part.clone() for key, part in state.as_dict(True).items()}
        floats[name] = dequantize_4bit(packed[name], state)
    save_file(floats, path)
    expected = expected_logits(oracle(folder))
    save_file(floats | packed, path)
    edit_config(folder, quantization_config=NF4)
    for backend in BACKENDS:
        assert_close(Group(folder, 2, backend).logits(), expected)


def test_a_row_of_zeros_stays_zero_in_every_mode(tmp_path, tiny):
    model = oracle(tiny("mistral")[0])
    model.model.layers[0].mlp.down_proj.weight.data[3] = 0
    model.save_pretrained(tmp_path)
    for mode in BITSANDBYTES:
        assert torch.cat(Group(tmp_path, quantize=mode).logits()).isfinite().all()
