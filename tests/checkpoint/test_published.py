"""Popular checkpoints' configs at their real widths, against transformers' empty model."""

import json
from contextlib import suppress

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.resolve import resolve
from shardline_router.config import ServedModel
from shardline_router.text.tokenizer import load_tokenizer
from tests.checkpoint.published import PUBLISHED
from tests.checkpoints import write_tokenizer


def write(folder, values, **flags):
    (folder / "config.json").write_text(json.dumps(values))
    return ModelConfig(folder=folder, **flags)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_is_read_as_transformers_reads_it(tmp_path, name):
    config = write(tmp_path, PUBLISHED[name] | {"quantization_config": None}, dtype="float32")
    settings = AutoConfig.from_pretrained(tmp_path, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(settings, trust_remote_code=False)
    assert describe_model(config, 1).weight_bytes == (4 * model.num_parameters(),)

    spec, rotary = resolve(config).spec, type(model.model.rotary_emb)(settings)
    kinds = getattr(settings, "layer_types", None) or ["sliding_attention"] * len(spec.layers)
    for layer, theirs, kind in zip(spec.attentions, model.model.layers, kinds, strict=True):
        window = getattr(settings, "sliding_window", None) if kind == "sliding_attention" else None
        assert (layer.window, layer.scale) == (window, theirs.self_attn.scaling)
        assert spec.norm_eps == settings.rms_norm_eps
        prefix = f"{kind}_" if hasattr(rotary, f"{kind}_inv_freq") else ""
        speeds = getattr(rotary, f"{prefix}inv_freq").tolist()
        assert layer.rope.speeds == pytest.approx(speeds, rel=1e-5)
        gain = settings.rope_parameters.get("attn_factor", 1)  # which transformers overlooks
        gain *= getattr(rotary, f"{prefix}attention_scaling")
        assert layer.rope.amplitude == pytest.approx(gain)


@pytest.mark.parametrize("name", PUBLISHED)
def test_nf4_splits_on_one_two_four_and_eight_shards(tmp_path, name):
    values = PUBLISHED[name]
    config = write(tmp_path, values, quantize="bitsandbytes-nf4")
    (whole,) = describe_model(config, 1).weight_bytes
    for ranks in (n for n in (2, 4, 8) if n <= values["num_attention_heads"]):
        assert whole <= sum(describe_model(config, ranks).weight_bytes) < 1.05 * whole


@pytest.mark.parametrize(
    ("name", "positions", "dtype"),
    [
        ("Llama-2-70b", 4096, "float16"),
        ("Llama-3.3-70B", 131_072, "bfloat16"),
        ("Qwen2.5-7B-1M", 262_144, "bfloat16"),
        ("gemma-2-27b", 8192, "bfloat16"),
    ],
)
def test_the_default_context_and_type(tmp_path, name, positions, dtype):
    facts = describe_model(write(tmp_path, PUBLISHED[name]), 1)
    assert (facts.max_positions, facts.dtype) == (positions, dtype)


YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "architectures": ["GPT2LMHeadModel"]},
        {"model_type": "llama", "rope_theta": 1e4, "rope_scaling": YARN},
        {"model_type": "gemma3_text", "rope_parameters": {"full_attention": {}}},
        {"model_type": "gemma3_text", "rope_parameters": {"sliding_attention": {}}},
        PUBLISHED["Qwen2.5-7B-1M"] | {"use_sliding_window": True},
        PUBLISHED["Llama-3.2-1B-bnb-4bit"],
        PUBLISHED["Phi-4-mini"],
    ],
)
def test_no_wrong_value_gives_a_traceback(tmp_path, values):
    def spoiled(values):
        for key, value in values.items():
            inner = spoiled(value) if isinstance(value, dict) else ()
            for wrong in (None, 0, 1, -1, 0.5, True, "x", [[]], {"x": []}, *inner):
                yield values | {key: wrong}

    for wrong in spoiled(values):
        with suppress(SetupError):
            assert describe_model(write(tmp_path, wrong), 2).vocab_size > 0


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_byte_level_tokenizer_that_calls_itself_llamas_keeps_its_spaces(tmp_path, family):
    """DeepSeek's distilled models have one. Earlier releases of transformers 5 dropped them."""
    write(tmp_path, {"model_type": family})
    write_tokenizer(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(path.read_text().replace("PreTrainedTokenizerFast", "LlamaTokenizerFast"))
    original = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    names = {"id": family, "name": family, "sha": None, "pipeline_tag": None}
    model = ServedModel(folder=tmp_path, vocab_size=original.get_vocab_size(), **names)
    loaded = load_tokenizer(model).backend_tokenizer
    assert (ids := loaded.encode("a b\n c").ids) == original.encode("a b\n c").ids
    assert loaded.decode(ids) == "a b\n c"
