"""Recognising a quantised checkpoint, and sizing it, from its small files alone."""

import json
from pathlib import Path

import pytest

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats import choose_format
from shardline_checkpoint.options import Options

PUBLISHED = Path(__file__).parents[3] / "shared/published/configs"
LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
    "torch_dtype": "float16",
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "sym": True}
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 4}
FP8 = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}


def compressed(packing="pack-quantized", ignore=("lm_head",), **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | weights}
    settings = {"format": packing, "config_groups": {"group_0": group}, "ignore": list(ignore)}
    return {"quant_method": "compressed-tensors", **settings}


def modelopt(algorithm):
    quantization = {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}
    return {"producer": {"name": "modelopt"}, "quantization": quantization}


@pytest.fixture
def describe(tmp_path):
    def run(saved=None, place="quantization_config", ranks=1, model=LLAMA_3_8B, **flags):
        in_a_file = place.endswith(".json")
        if in_a_file:
            (tmp_path / place).write_text(json.dumps(saved))
        (tmp_path / "config.json").write_text(
            json.dumps(model | ({} if in_a_file else {place: saved}))
        )
        return describe_model(ModelConfig(folder=tmp_path, **flags), ranks)

    return run


@pytest.mark.parametrize(
    ("saved", "place", "name", "bits"),
    [
        (AWQ, "quantization_config", "awq", 4 + 20 / 128),
        ({"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, "quant_config.json", "awq", 4.625),
        (GPTQ, "quantization_config", "gptq", 4 + 20 / 128),
        ({"bits": 8, "group_size": -1}, "quantize_config.json", "gptq", 8),
        (FP8, "quantization_config", "fp8", 8),
        ({"quant_method": "fbgemm_fp8"}, "quantization_config", "fp8", 8),
        (compressed(), "compression_config", "compressed-tensors", 4.125),
        (modelopt("FP8"), "hf_quant_config.json", "modelopt", 8),
        (modelopt("NVFP4"), "hf_quant_config.json", "modelopt", 4.5),
        (modelopt("NVFP4")["quantization"], "quantization_config", "modelopt", 4.5),
        (modelopt(None), "hf_quant_config.json", None, 16),
    ],
)
def test_a_format_is_recognised_and_sized_as_it_is_on_disk(describe, saved, place, name, bits):
    on_disk = 6_979_321_856 * bits / 8 + 2 * 128256 * 4096 * 2  # layers, embedding and head
    for ranks, allowed in [(1, 0.02), (3, 0.05), (8, 0.15)]:
        facts = describe(saved, place, ranks)
        assert facts.quantize == name
        assert sum(facts.weight_bytes) == pytest.approx(on_disk, rel=allowed)


@pytest.mark.parametrize(
    ("entry", "left_alone"),
    [
        ("model.layers.1.mlp.up_proj", {"layers.1.mlp.up_proj"}),
        ("model.layers.1", {"layers.1.mlp.up_proj", "layers.1.mlp.gate_proj"}),
        ("up_proj", {"layers.1.mlp.up_proj", "layers.10.mlp.up_proj"}),
        ("mlp.gate", set()),
        ("model.layers.*.mlp.gate_proj", {"layers.1.mlp.gate_proj"}),
        ("*.10.mlp", {"layers.10.mlp.up_proj"}),
        ("language_model.model.layers.10*", {"layers.10.mlp.up_proj"}),
        (r"re:model\.layers\.\d\..*up", {"layers.1.mlp.up_proj"}),
        (r"re:(?!.*layers\.1\.).*proj", {"layers.10.mlp.up_proj"}),
        ("re:up_proj", set()),  # as in compressed-tensors, it must match from the start
    ],
)
def test_lists_of_modules_left_unquantised(describe, entry, left_alone):
    form = describe(compressed(ignore=[entry])).format
    names = ["layers.1.mlp.up_proj", "layers.1.mlp.gate_proj", "layers.10.mlp.up_proj"]
    assert {name for name in names if form.of(name, "layer").name is None} == left_alone


@pytest.mark.parametrize(
    ("saved", "complaint"),
    [
        (AWQ | {"version": "gemv"}, '`version` to "gemv".*GEMM'),
        (AWQ | {"version": "marlin"}, '"marlin"'),
        (AWQ | {"backend": "llm-awq"}, '"llm-awq"'),
        (AWQ | {"zero_point": False}, "`zero_point`"),
        (AWQ | {"bits": 8}, "4 bits only"),
        (AWQ | {"group_size": 24}, "multiple of 16"),
        (GPTQ | {"bits": 5}, "2, 3, 4 and 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, '"marlin"'),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, '"int16"'),
        (GPTQ | {"adapter": {"name": "lora"}}, "`adapter`"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 6}}}, "`dynamic`.*`bits` to 6"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not a regular expression"),
        (FP8 | {"fmt": "e4m3fnuz"}, "e4m3fnuz"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (FP8 | {"ignored_layers": [3]}, "names of modules"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "transformed"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("dense"), '"dense"'),
        (compressed(type="float", num_bits=6, group_size=32), "float weights of 6 bits"),
        (compressed(type="float", num_bits=8, symmetric=False), "asymmetric float"),
        (modelopt("W4A16_AWQ"), "W4A16_AWQ"),
        (modelopt("NVFP4_AWQ"), "NVFP4_AWQ"),
        (AUTO_ROUND | {"packing_format": "auto_round"}, "`packing_format`"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "`data_type`"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 8}}}, "`extra_config`"),
        ({"quant_method": "exl2"}, '"exl2".*only these'),
        ({"group_size": 64, "bits": 4}, "only these"),  # MLX
    ],
)
def test_what_cannot_be_served_is_refused_by_name(describe, saved, complaint):
    with pytest.raises(SetupError, match=complaint):
        describe(saved)


def test_mlx_is_refused_by_its_own_key(describe):
    with pytest.raises(SetupError, match=r"`quantization` .* MLX"):
        describe({"group_size": 64, "bits": 4}, "quantization")


def test_a_config_that_names_no_method_leaves_it_to_the_file_beside_it(describe):
    model = LLAMA_3_8B | {"quantization_config": {"bits": 4, "group_size": 128}}
    assert describe({"bits": 4}, "quantize_config.json", model=model).quantize == "gptq"


@pytest.mark.parametrize("family", ["starcoder2", "gpt_neox", "gpt_bigcode"])
def test_awq_with_scaled_activations_is_refused_from_its_config(describe, family):
    with pytest.raises(SetupError, match=r"mlp\.act\.scales"):
        describe(AWQ, model=LLAMA_3_8B | {"model_type": family})


def test_zeros_that_are_saved_like_other_weights_are_no_obstacle(describe):
    saved = compressed() | {"sparsity_config": {"format": "dense"}, "transform_config": {}}
    assert describe(saved).quantize == "compressed-tensors"


@pytest.mark.parametrize(
    ("saved", "asked", "found"),
    [
        (AWQ, "awq", "awq"),
        (GPTQ, "gptq", "gptq"),
        (GPTQ, "marlin", "gptq"),
        (compressed(), "compressed-tensors", "compressed-tensors"),
        (FP8, "fp8", "fp8"),
        (modelopt("FP8"), "fp8", "modelopt"),
        (None, "fp8", "fp8"),
        (None, "eetq", "eetq"),
    ],
)
def test_tgis_values_of_quantize_work(describe, saved, asked, found):
    assert describe(saved, quantize=asked).quantize == found


@pytest.mark.parametrize(
    ("saved", "flags", "complaint"),
    [
        *(
            (None, {"quantize": name}, "--quantize int4")
            for name in ("awq", "gptq", "marlin", "compressed-tensors", "exl2")
        ),
        (AWQ, {"quantize": "gptq"}, "saved as awq.*Leave out --quantize"),
        (GPTQ | {"lm_head": True}, {"quantize_head": "int8"}, "Leave out --quantize-head"),
    ],
)
def test_or_name_what_to_use_instead(describe, saved, flags, complaint):
    with pytest.raises(SetupError, match=complaint):
        describe(saved, **flags)


def published(name):
    if not PUBLISHED.is_dir():
        pytest.skip("the published configs are not here")
    return json.loads((PUBLISHED / f"{name}.json").read_text())


_LLAMA_4, _QWEN = "language_model.model.layers.3.", "model.language_model.layers.3."


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        (
            "Llama-4-Scout-FP8-dynamic",
            {
                _LLAMA_4 + "feed_forward.experts.0.up_proj": "fp8",
                _LLAMA_4 + "self_attn.q_proj": None,
                "lm_head": None,
            },
        ),
        ("deepseek-ai--DeepSeek-V3", {"layers.3.mlp.experts.0.up_proj": "fp8", "lm_head": None}),
        ("deepseek-ai--DeepSeek-V3.2", {"layers.3.self_attn.q_a_proj": "fp8"}),
        (
            "nvidia--Qwen3.6-35B-A3B-NVFP4",
            {
                _QWEN + "mlp.experts.7.up_proj": "nvfp4",
                _QWEN + "self_attn.q_proj": "fp8",
                _QWEN + "mlp.shared_expert_gate": None,
                "lm_head": "nvfp4",
            },
        ),
        (
            "openai--gpt-oss-20b",
            {"layers.3.mlp.experts.0.down_proj": "mxfp4", "layers.3.self_attn.q_proj": None},
        ),
        ("zai-org--GLM-5-FP8", {"layers.3.self_attn.o_proj": "fp8", "layers.3.mlp.gate": None}),
    ],
)
def test_published_configs_give_each_matrix_its_format(tmp_path, name, formats):
    form = choose_format(tmp_path, Options(published(name)), None, None)
    roles = {matrix: "head" if matrix == "lm_head" else "layer" for matrix in formats}
    assert {matrix: form.of(matrix, role).name for matrix, role in roles.items()} == formats


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_published_fp8_checkpoints_are_sized_by_their_parameters(describe, ranks):
    qwen = published("Qwen--Qwen3-32B-FP8")
    facts = describe(qwen["quantization_config"], model=qwen, ranks=ranks)
    assert sum(facts.weight_bytes) == pytest.approx(31.2e9 + 2 * 1.56e9, rel=0.04)
    llama = published("nvidia--Llama-3.1-70B-Instruct-FP8")
    facts = describe(modelopt("FP8"), "hf_quant_config.json", ranks, llama)
    assert sum(facts.weight_bytes) == pytest.approx(68.45e9 + 2 * 2.1e9, rel=0.01)
