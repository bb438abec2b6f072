import json
import random
import shutil

import pytest
from transformers import AutoConfig

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from tests.checkpoints import edit_config, make_checkpoint, oracle
from tests.quantized import awq, save_quantized
from tests.shards.models.harness import Group, assert_close, cache_bytes_per_token, expected_logits

REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "homemade"

class Model(LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        {extra}
"""


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "phi3"])
def test_a_native_family_can_be_left_to_transformers(tiny, family):
    folder, expected = tiny(family)
    group = Group(folder, 3, impl="transformers")
    assert group.models[0].impl == "transformers"
    assert_close(group.logits(), expected)


@pytest.fixture
def deepseek(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    widths = {"intermediate_size": 128, "moe_intermediate_size": 128, "q_lora_rank": 64}
    options = {"first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 64}
    return make_checkpoint(tmp_path, "deepseek_v3", **experts, **widths, **options)


def test_latent_attention_has_values_narrower_than_its_keys(deepseek):
    assert_close(Group(deepseek, 2).logits(), expected_logits(oracle(deepseek)))


def test_saved_buffers_do_not_follow_a_file_that_is_overwritten(deepseek):
    """The router's e_score_correction_bias is one."""
    group, path = Group(deepseek), deepseek / "model.safetensors"
    before = group.logits()
    with path.open("r+b") as file:
        file.write(random.Random(0).randbytes(path.stat().st_size))
    assert_close(group.logits(), before, within=0)


@pytest.mark.parametrize(("family", "cache_is_split"), [("starcoder2", True), ("olmo2", False)])
def test_the_plan_splits_the_weights(tiny, family, cache_is_split):
    folder, _ = tiny(family)
    (whole,), halves = Group(folder).models, Group(folder, 2).models
    assert whole.weight_bytes == sum(p.nbytes for p in oracle(folder).parameters())
    assert sum(half.weight_bytes for half in halves) < 1.01 * whole.weight_bytes
    assert cache_bytes_per_token(whole) == 2 * 2 * 2 * 64 * 4
    assert (cache_bytes_per_token(halves[0]) < cache_bytes_per_token(whole)) == cache_is_split


def test_a_model_without_a_plan_runs_on_one_shard_only(tiny):
    folder, expected = tiny("gpt2")
    assert_close(Group(folder, impl="transformers").logits(), expected)
    with pytest.raises(SetupError, match=r"no plan for sharding it. Use --num-shard 1"):
        Group(folder, 2, impl="transformers")


def test_native_is_refused_where_there_is_none(tiny):
    with pytest.raises(SetupError, match="no native model for `olmo2`"):
        describe_model(ModelConfig(folder=tiny("olmo2")[0], impl="native"), 1)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("bart", "encoder-decoder"),
        ("llava", "images"),
        ("mamba", "recurrent state"),
        ("jamba", "recurrent state"),
        ("lfm2", "recurrent state"),
        ("recurrent_gemma", "recurrent state"),
    ],
)
def test_what_cannot_work_is_refused_from_its_config_alone(tmp_path, family, reason):
    (tmp_path / "config.json").write_text(json.dumps(AutoConfig.for_model(family).to_dict()))
    with pytest.raises(SetupError, match=f"^This `{family}` model cannot be served: .*{reason}.*$"):
        describe_model(ModelConfig(folder=tmp_path), 1)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("bloom", {}, "attention interface"),
        ("rwkv", {}, "attention interface"),
        (
            "gpt_oss",
            {"num_local_experts": 4, "intermediate_size": 64, "num_key_value_heads": 2},
            "sinks",
        ),
    ],
)
def test_attention_that_no_backend_does_is_refused(tmp_path, family, options, reason):
    with pytest.raises(SetupError, match=f"^This `{family}` model cannot be served: .*{reason}.*$"):
        Group(make_checkpoint(tmp_path, family, **options), impl="transformers")


@pytest.fixture
def homemade(editable, tmp_path, monkeypatch):
    """A checkpoint that is defined by its own code, which leaves a mark if it runs."""
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)

    def make(extra=""):
        folder, expected = editable()
        mark = f"open({str(folder / 'ran')!r}, 'w').close()"
        (folder / "homemade.py").write_text(mark + REMOTE_CODE.format(extra=extra))
        auto_map = {"AutoConfig": "homemade.Config", "AutoModelForCausalLM": "homemade.Model"}
        edit_config(folder, model_type="homemade", auto_map=auto_map)
        return folder, expected

    return make


def test_a_checkpoints_code_runs_only_when_trusted(homemade):
    folder, expected = homemade()
    with pytest.raises(SetupError, match="--trust-remote-code"):
        Group(folder)
    assert not (folder / "ran").exists()
    assert_close(Group(folder, 2, trust_remote_code=True).logits(), expected)
    assert (folder / "ran").exists()


def test_a_checkpoints_own_code_runs_on_quantised_weights(homemade, tmp_path):
    source, packed, unpacked = homemade()[0], tmp_path / "packed", tmp_path / "unpacked"
    shutil.copy(source / "homemade.py", save_quantized(source, packed, awq, unpacked))
    edit_config(unpacked, model_type="llama", without=["auto_map"])
    found = Group(packed, 2, trust_remote_code=True).logits()
    assert_close(found, expected_logits(oracle(unpacked)))


def test_a_head_that_does_more_than_multiply_keeps_doing_it(homemade):
    doubled = "{'forward': lambda head, x: 2 * x @ head.weight.T}"
    folder, expected = homemade(
        f"self.lm_head.__class__ = type('Head', (type(self.lm_head),), {doubled})"
    )
    found = Group(folder, 2, trust_remote_code=True).logits()
    assert_close(found, [2 * logits for logits in expected])


def test_a_model_that_mixes_tokens_outside_attention_is_caught(homemade):
    folder, _ = homemade("self.model.norm.register_forward_hook(lambda m, x, y: y.cumsum(1))")
    with pytest.raises(SetupError, match="affect each other outside attention"):
        Group(folder, trust_remote_code=True)


@pytest.mark.parametrize("line", ["assert False", "undefined", "open('')", "1 / 0", "("])
def test_any_failure_of_a_checkpoints_code_is_told_in_one_line(homemade, line):
    folder, _ = homemade(line)
    with pytest.raises(SetupError, match=r"^[^\n]*it fails in transformers \(\w+Error[^\n]*$"):
        Group(folder, trust_remote_code=True)


def test_a_config_that_transformers_rejects_is_told_in_one_line(editable):
    folder, _ = editable("olmo2")
    edit_config(folder, hidden_size="256")
    with pytest.raises(SetupError, match=r"^[^\n]*hidden_size[^\n]*$"):
        Group(folder)


def test_an_unknown_model_type_is_refused(editable):
    folder, _ = editable()
    edit_config(folder, model_type="banana")
    with pytest.raises(SetupError, match=r"`banana`.*does not know it"):
        Group(folder)
