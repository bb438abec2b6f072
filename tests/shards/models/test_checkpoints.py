"""Checkpoints as they are published, and as they are broken."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_shards.weights import tensors as reader
from tests.checkpoints import edit_config, make_checkpoint, oracle
from tests.shards.models.harness import Group, assert_close, expected_logits

IMPLS = ["native", "transformers"]


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


def pickle_weights(folder, extra=None, **options):
    tensors = load_file(folder / "model.safetensors") | (extra or {})
    torch.save(tensors, folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("impl", IMPLS)
def test_an_index_of_many_files(tiny, tmp_path, impl):
    folder, expected = tiny("llama")
    oracle(folder).save_pretrained(tmp_path, max_shard_size="1MB")
    files = sorted(tmp_path.glob("*.safetensors"))
    assert len(files) > 2
    assert_close(Group(tmp_path, 2, impl=impl).logits(), expected)
    files[1].unlink()
    with pytest.raises(SetupError, match=f"missing, such as {files[1].name}"):
        Group(tmp_path, impl=impl)


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_weights(editable, zipped, impl):
    folder, expected = editable()
    pickle_weights(folder, _use_new_zipfile_serialization=zipped)
    assert_close(Group(folder, 2, impl=impl).logits(), expected)


@pytest.mark.parametrize("impl", IMPLS)
def test_a_pickle_cannot_run_code(editable, impl):
    folder, _ = editable()
    marker = folder / "ran"

    class Payload:
        def __reduce__(self):
            return marker.touch, ()

    pickle_weights(folder, {"payload": Payload()})
    with pytest.raises(SetupError, match="could run code"):
        Group(folder, impl=impl, trust_remote_code=True)
    assert not marker.exists()


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("impl", IMPLS)
def test_sixteen_bit_checkpoints(tmp_path, stored, impl):
    folder = make_checkpoint(tmp_path, dtype=stored)
    dtype = describe_model(ModelConfig(folder=folder, impl=impl), 1).dtype
    assert getattr(torch, dtype) == stored
    expected = expected_logits(oracle(folder))
    assert_close(Group(folder, 2, impl=impl).logits(), expected)
    found = Group(folder, 2, dtype=dtype, impl=impl).logits()
    assert_close(found, expected, within=16 * torch.finfo(stored).eps)


def test_a_header_is_read_once_and_tensors_may_lie_at_any_offset(tmp_path, monkeypatch):
    saved = {
        "odd": torch.arange(5001).to(torch.uint8),
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 3),
        "matrix": torch.arange(6000.0).view(3, -1),
        "half": torch.arange(7.0).bfloat16(),
    }
    path = tmp_path / "model.safetensors"
    save_file(saved, path)
    # The first releases of safetensors did not pad the header.
    data = path.read_bytes()
    size = int.from_bytes(data[:8], "little")
    path.write_bytes((size + 1).to_bytes(8, "little") + data[8:][:size] + b" " + data[8 + size :])
    tensors = reader.CheckpointTensors.open(tmp_path)
    monkeypatch.delattr(reader, "safe_open")
    monkeypatch.delattr(reader, "json")
    assert_close({name: tensors.view(name).clone() for name in tensors}, saved, within=0)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_saved_in_two_fused_tensors(tiny, tmp_path, family):
    folder, expected = tiny(family)
    oracle(folder).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_close(Group(tmp_path, 3, impl="native").logits(), expected)
    fused, apart = (Group(f, 2, "cpu", quantize="bitsandbytes-nf4") for f in (tmp_path, folder))
    assert_close(fused.logits(), apart.logits(), within=0)
    edit_config(tmp_path, num_local_experts=3)
    with pytest.raises(SetupError, match="gate_up_proj has shape"):
        Group(tmp_path)


def test_gpt2_as_first_published_has_no_prefix_and_saves_its_masks(editable):
    folder, expected = editable("gpt2")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    rewrite(folder, lambda old: {n.removeprefix("transformer."): t for n, t in old.items()} | mask)
    assert_close(Group(folder, 2).logits(), expected)


def test_a_tied_matrix_may_be_saved_under_either_name_or_both(editable):
    folder, expected = editable("qwen2")
    size = Group(folder).models[0].weight_bytes
    embedding = "model.embed_tokens.weight"
    for change in (
        lambda old: old | {"lm_head.weight": old[embedding].clone()},
        lambda old: {name: tensor for name, tensor in old.items() if name != embedding},
    ):
        rewrite(folder, change)
        group = Group(folder)
        assert group.models[0].weight_bytes == size
        assert_close(group.logits(), expected)


def test_a_head_of_its_own_wins_over_a_config_that_ties_it(editable):
    folder, _ = editable()
    edit_config(folder, tie_word_embeddings=True)
    assert_close(Group(folder, 2).logits(), expected_logits(oracle(folder)))


@pytest.mark.parametrize("impl", IMPLS)
def test_nothing_loaded_points_into_the_file(editable, impl):
    folder, expected = editable()
    group, path = Group(folder, impl=impl), folder / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_close(group.logits(), expected)


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("kept", [0, 5, 100, -1000])
def test_a_truncated_file_is_named(editable, kept, pickled):
    folder, _ = editable()
    if pickled:
        pickle_weights(folder)
    path = folder / ("pytorch_model.bin" if pickled else "model.safetensors")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(SetupError, match=f"{path.name}.* damaged"):
        Group(folder)


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"num_hidden_layers": 3}, "no tensor .*layers.2"),
        ({"num_hidden_layers": 1}, "no place for .*layers.1"),
        ({"mlp_bias": False}, "no place for .*_proj.bias"),
        ({"intermediate_size": 256}, r"_proj.* has shape .*320.* instead of .*256"),
        ({"vocab_size": 300}, r"shape \[301, 256\] instead of \[300, 256\]"),
    ],
)
def test_a_config_from_another_model_is_refused(editable, changes, complaint, impl):
    folder, _ = editable()
    edit_config(folder, **changes)
    with pytest.raises(SetupError, match=f"does not match its config.json.*{complaint}"):
        Group(folder, impl=impl)


@pytest.mark.parametrize(
    ("family", "changes", "complaint"),
    [
        ("llama", {"clip_qkv": 8.0}, "`clip_qkv` to 8.0.*changes a model's results"),
        ("llama", {"rope_interleaved": True}, "`rope_interleaved` to true"),
        ("llama", {"sliding_window": 16}, "`sliding_window`"),
        ("llama", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ("llama", {"hidden_act": "xielu"}, "`hidden_act`.*the choices are silu"),
        ("llama", {"hidden_size": "256"}, "`hidden_size`.*of type int"),
        ("llama", {"num_attention_heads": 0}, "`num_attention_heads`.*above 0"),
        ("llama", {"num_key_value_heads": 3}, "does not divide the 4"),
        ("llama", {"rope_scaling": {"type": "spiral"}}, '"spiral".*the choices are'),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "has no `factor`"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, "`alpha`"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, '"hqq".*only these'),
        ("llama", {"quantization_config": {"group_size": 64, "bits": 4}}, "only these"),
        ("qwen2", {"architectures": ["Qwen2ForRewardModel"]}, "does not generate text"),
        ("olmo2", {"is_causal": False}, "not causal"),
        ("llama", {"model_type": None}, "has no `model_type`"),
        ("mistral", {"attention_bias": True}, "`attention_bias`"),
        ("mixtral", {"num_experts_per_tok": 5}, "only 4 experts"),
        ("gemma2", {"layer_types": ["full_attention"]}, "each of the 2 layers"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "`use_bidirectional_attention`"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "list of 24 factors"),
        ("gpt2", {"add_cross_attention": True}, "`add_cross_attention`"),
    ],
)
def test_an_option_that_is_not_understood_is_refused(editable, family, changes, complaint):
    folder, _ = editable(family)
    edit_config(folder, **changes)
    with pytest.raises(SetupError, match=complaint):
        describe_model(ModelConfig(folder=folder), 1)


def test_bookkeeping_and_switches_that_are_off_are_accepted(editable):
    folder, expected = editable()
    edit_config(
        folder,
        _name_or_path="x",
        unsloth_version="1",
        rope_interleaved=False,
        sliding_window=None,
        max_length=20,
        auto_map={"AutoModelForCausalLM": "code.Model"},
    )
    assert_close(Group(folder).logits(), expected)


@pytest.mark.parametrize(
    ("text", "complaint"), [(None, "Cannot read"), ("{", "not valid JSON"), ("[]", "JSON object")]
)
def test_a_broken_config_is_named(tmp_path, text, complaint):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(SetupError, match=complaint):
        describe_model(ModelConfig(folder=tmp_path), 1)


def test_a_native_shard_never_imports_transformers(tiny):
    script = f"""
import json, pathlib, sys, torch
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.collectives.base import Alone
from shardline_checkpoint.config import ModelConfig
from shardline_shards.models.load import load_model
config = ModelConfig(folder=pathlib.Path({str(tiny("llama")[0])!r}), quantize="bitsandbytes-nf4")
load_model(config, ReferenceBackend(torch.device("cpu"), torch.float16), Alone())
print(json.dumps(list(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert "transformers" not in json.loads(done.stdout)
