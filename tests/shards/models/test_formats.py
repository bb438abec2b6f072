"""Checkpoints that were saved quantised, against transformers on the weights that the format's own
library unpacks."""

import functools
import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.resolve import resolve
from shardline_shards.models.transformers_backend.build import build
from shardline_shards.weights.tensors import CheckpointTensors
from tests import quantized
from tests.checkpoints import edit_config, make_checkpoint, oracle
from tests.quantized import awq, compressed, gptq, renamed, save_quantized, scheme
from tests.shards.models.harness import PROMPTS, Group, assert_close, expected_logits

_NARROW = {"num_hidden_layers": 1}
_EXPERTS = {"num_local_experts": 3, "intermediate_size": 256, **_NARROW}
MODELS = {
    "llama": ("llama", {"intermediate_size": 384, "vocab_size": 320, **_NARROW}),
    "ragged": ("mistral", _NARROW),  # 320 is two and a half groups of 128
    "phi3": ("phi3", _NARROW),
    "gpt2": ("gpt2", _NARROW),
    "tied": ("qwen2", _NARROW),
    "mixtral": ("mixtral", _EXPERTS),
    "fused": ("mixtral", _EXPERTS),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, **_NARROW}),
    "qwen3.5": ("qwen3_5_text", {}),
    "neox": ("gpt_neox", _NARROW),
    "deepseek": (
        "deepseek_v3",
        {
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
            "moe_intermediate_size": 192,
            "first_k_dense_replace": 0,
            "num_key_value_heads": 4,
            "q_lora_rank": 64,
            "kv_lora_rank": 64,
            "qk_rope_head_dim": 16,
            "v_head_dim": 32,
            "qk_nope_head_dim": 16,
            **_NARROW,
        },
    ),
}


def modelopt(floats, algorithm):
    """ModelOpt's names for compressed-tensors' bytes. test_modelopt.py runs its own exporter."""
    config = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    packing = renamed(
        compressed(floats, algorithm),
        {"producer": {"name": "modelopt"}, "quantization": config},
        "hf_quant_config.json",
        weight_packed="weight",
        weight_global_scale=("weight_scale_2", lambda scale: 1 / scale[0]),
        input_global_scale="input_scale",
    )
    packing.tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(0.1)
    return packing


def ct(*schemes, **options):
    return lambda floats: compressed(floats, *schemes, **options)


_GROUPS = (
    scheme(num_bits=4, group_size=32),
    scheme("re:.*(k|up)_proj$", num_bits=8, type="float", strategy="channel"),
    scheme("model.layers.0.self_attn.k_proj", num_bits=8, group_size=64, symmetric=False),
)
CASES = {
    "awq": ("llama", partial(awq, group_size=128)),
    "awq-32-skipping": ("ragged", partial(awq, group_size=32, skip=["k_proj", "mlp.down_proj"])),
    "awq-row": ("phi3", partial(awq, group_size=-1)),
    "gptq": ("ragged", gptq),
    "gptq-desc-act": ("llama", partial(gptq, desc_act=True, sym=False, head=True)),
    "gptq-8-v2": ("gpt2", partial(gptq, bits=8, group_size=32, sym=False, v2=True)),
    "gptq-row": ("mixtral", partial(gptq, group_size=-1, desc_act=True)),
    "gptq-dynamic": (
        "llama",
        partial(gptq, bits=3, sym=False, dynamic={"v_proj": {}, "up": {"bits": 2}}),
    ),
    "int4": ("llama", ct("W4A16")),
    "int4-asymmetric": ("llama", ct("W4A16_ASYM", ignore=[])),
    "int4-activation-order": ("ragged", quantized.compressed_in_activation_order),
    "int4-unpacked": ("ragged", ct(scheme(num_bits=4, group_size=64), packing="int-quantized")),
    "int8": ("phi3", ct("W8A8")),
    "config-groups": ("ragged", ct(*_GROUPS, ignore=["lm_head", "re:.*o_proj"])),
    "fp8-tensor": ("tied", ct("FP8")),
    "fp8-channel": ("ragged", ct("FP8_DYNAMIC")),
    "fp8-ragged-blocks": ("phi3", quantized.fp8_blocks),
    "fp8-fused": ("fused", partial(quantized.fp8_by_transformers, scale_fmt="ue8m0")),
    "fp8-modelopt": ("ragged", partial(modelopt, algorithm="FP8")),
    "mxfp8": ("ragged", ct("MXFP8")),
    "mxfp4": ("ragged", ct("MXFP4")),
    "mxfp4-fused": ("fused", quantized.mxfp4_fused),
    "mxfp4-gpt-oss": ("gpt-oss", partial(quantized.mxfp4_fused, inputs_first=True)),
    "fp8-delta-net": ("qwen3.5", quantized.fp8_blocks),
    "int4-delta-net": ("qwen3.5", ct(scheme(num_bits=4, group_size=32))),
    "nvfp4": ("mixtral", ct("NVFP4")),
    "nvfp4-modelopt": ("ragged", partial(modelopt, algorithm="NVFP4")),
    "neox-gptq": ("neox", partial(gptq, group_size=64, desc_act=True)),
    "deepseek-fp8": ("deepseek", quantized.fp8_blocks),
}
NATIVE = [case for case in CASES if case != "neox-gptq"]
STEPS = [(44, 69, 6), (1, 1, 1)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @functools.cache
    def make(model):
        family, options = MODELS[model]
        folder = make_checkpoint(tmp_path_factory.mktemp(model), family, **options)
        if model == "fused":
            oracle(folder).save_pretrained(folder := folder / "fused", save_original_format=False)
        return folder

    return make


@pytest.fixture(scope="module")
def saved(source, tmp_path_factory):
    """case -> its folder, and the oracle's logprobs."""

    @functools.cache
    def make(case):
        (model, packer), root = CASES[case], tmp_path_factory.mktemp(case)
        folder = save_quantized(source(model), root / "packed", packer, root / "unpacked")
        return folder, logprobs(expected_logits(oracle(root / "unpacked")))

    return make


def logprobs(logits):
    return [rows.log_softmax(-1) for rows in logits]


def check(group, expected):
    assert_close(logprobs(group.logits(steps=STEPS)), expected, within=1e-3)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", NATIVE)
def test_logprobs_on_one_two_and_three_shards(saved, case, backend):
    folder, expected = saved(case)
    found = [logprobs(Group(folder, ranks, backend).logits(steps=STEPS)) for ranks in (1, 2, 3)]
    for each in found:
        assert_close(each, expected, within=1e-3)
        if backend == "cpu":
            assert_close(each, found[0], within=0)


@pytest.mark.parametrize(
    "case", ["neox-gptq", "deepseek-fp8", "int4-asymmetric", "nvfp4", "fp8-fused", "fp8-tensor"]
)
def test_the_transformers_backend_has_the_formats_too(saved, case):
    folder, expected = saved(case)
    check(Group(folder, 2, impl="transformers"), expected)


@pytest.mark.parametrize("case", ["awq", "gptq-desc-act", "fp8-ragged-blocks", "nvfp4"])
def test_neither_load_nor_shards_change_a_bit_on_cpu(saved, case):
    alone, sharded = (Group(saved(case)[0], n, "cpu", dtype="bfloat16") for n in (1, 2))
    assert torch.equal(alone.logits(PROMPTS[:1], [(45,)])[0], sharded.logits()[0])


@pytest.mark.parametrize("case", NATIVE)
def test_weights_stay_packed_and_their_size_is_known_beforehand(saved, case):
    folder, _ = saved(case)
    # Unquantised matrices are float32 in these files, and would hide a difference.
    tensors = load_file(folder / "model.safetensors")
    floats = [t for n, t in tensors.items() if n.endswith("weight") and t.dtype == torch.float32]
    float_bytes = sum(tensor.nbytes for tensor in floats)
    on_disk = sum(tensor.nbytes for tensor in tensors.values()) - float_bytes
    padding = sum(-len(t) % 32 * t[0].nbytes for t in floats if t.ndim == 2)  # to whole panels
    for backend, spare in [("reference", 0), ("cpu", padding)]:
        held = Group(folder, 1, backend).models[0].weight_bytes
        assert held - float_bytes - spare < 1.15 * on_disk
    if MODELS[CASES[case][0]] != MODELS["fused"]:  # whose config does not list all that is floats
        facts = describe_model(ModelConfig(folder=folder, dtype="float32"), 3)
        found = [model.weight_bytes for model in Group(folder, 3).models]
        # The estimate takes q, k and v to share one activation order, as they usually do.
        assert facts.weight_bytes == pytest.approx(found, abs=3 * 1024)


def changed(saved, case, tmp_path, tensors=None, **options):
    """A copy with other tensors, which None removes, or other options in its config."""
    folder = shutil.copytree(saved(case)[0], tmp_path / case)
    old = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    new = old | (tensors(old) if tensors else {})
    save_file({name: t for name, t in new.items() if t is not None}, folder / "model.safetensors")
    if options:
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_config(folder, quantization_config=config | options)
    return folder


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("case", "tensors", "options", "complaint"),
    [
        ("gptq", None, {"checkpoint_format": "gptq_v2"}, "as `checkpoint_format` gptq saves"),
        ("gptq", None, {"bits": 8}, "q_proj.qweight has shape"),
        ("awq", None, {"quant_method": "gptq"}, "q_proj.qweight has shape"),
        ("awq", None, {"group_size": 64}, "q_proj.qzeros has shape"),
        ("awq", None, {"quant_method": "fp8"}, "are awq or gptq, but .* says fp8"),
        ("fp8-ragged-blocks", None, {"weight_block_size": [64, 64]}, "scale_inv has shape"),
        ("fp8-ragged-blocks", None, {"weight_block_size": None}, "scale_inv has shape"),
        ("gptq", lambda t: {f"{UP}.g_idx": t[f"{UP}.g_idx"] + 1}, {}, "a group outside"),
        ("gptq", lambda t: {f"{UP}.bias": t[f"{UP}.bias"] + 1}, {}, "no place for .*up_proj.bias"),
        ("int4-asymmetric", lambda t: {f"{UP}.weight_zero_point": None}, {}, "no tensor .*zero"),
        ("fp8-channel", lambda t: {f"{UP}.weight_scale": None}, {}, "with no scales"),
        ("fp8-channel", lambda t: {f"{UP}.weight": t[f"{UP}.weight"].half()}, {}, "holds torch.f"),
        ("nvfp4-modelopt", lambda t: {f"{UP}.pre_quant_scale": torch.ones(256)}, {}, "no place"),
    ],
)
@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_tensors_that_disagree_with_the_config_are_refused(
    saved, tmp_path, case, tensors, options, complaint, impl
):
    with pytest.raises(SetupError, match=complaint):
        Group(changed(saved, case, tmp_path, tensors, **options), impl=impl)


def test_a_lost_or_stale_hf_quant_config_is_named(saved, source, tmp_path):
    folder, plain = changed(saved, "fp8-modelopt", tmp_path), tmp_path / "plain"
    shutil.move(folder / "hf_quant_config.json", shutil.copytree(source("ragged"), plain))
    with pytest.raises(SetupError, match=r"with scales, but .*hf_quant_config.json.* is missing"):
        Group(folder)
    with pytest.raises(SetupError, match=r"not quantised, but .*hf_quant_config.json.* Remove"):
        Group(plain)


def test_the_tensors_decide_what_a_config_does_not_say(saved, tmp_path):
    stale = {"desc_act": False, "sym": True, "lm_head": False, "modules_to_not_convert": ["mlp"]}
    check(Group(changed(saved, "gptq-desc-act", tmp_path, **stale), 2), saved("gptq-desc-act")[1])


@pytest.mark.parametrize("impl", ["native", "transformers"])
def test_a_file_with_autogptqs_name_is_served(saved, tmp_path, impl):
    folder = changed(saved, "gptq", tmp_path)
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-128g.safetensors")
    check(Group(folder, impl=impl), saved("gptq")[1])
    (folder / "gptq_model-8bit--1g.safetensors").touch()
    with pytest.raises(SetupError, match="several models"):
        Group(folder, impl=impl)


def test_autorounds_own_name_for_gptq(saved, tmp_path):
    """Its exporter gives `auto_round:auto_gptq` to the packer that made this case, less g_idx."""
    folder = changed(saved, "gptq", tmp_path, lambda t: {n: None for n in t if "g_idx" in n})
    config = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "bits": 4}
    config |= {"data_type": "int", "sym": True, "extra_config": {".*mlp\\.gate.*": {"bits": 16}}}
    edit_config(folder, quantization_config=config)
    check(Group(folder), saved("gptq")[1])


def test_a_zero_point_of_0_as_gptqmodel_saves_it(source, tmp_path):
    """It turns gptq_v2 into gptq by taking 0x11111111 from each word."""

    def with_a_zero(floats):
        packing = gptq(floats, sym=False, v2=True)
        packing.tensors[f"{UP}.qzeros"] &= ~0xF0
        return packing

    def converted(floats):
        packing = with_a_zero(floats)
        config = packing.config | {"checkpoint_format": "gptq"}
        config["meta"] = {"quantizer": ["gptqmodel:2.2.0"]}
        return renamed(packing, config, qzeros=("qzeros", lambda words: words - 0x11111111))

    folders = [
        save_quantized(source("ragged"), tmp_path / p.__name__, p) for p in (with_a_zero, converted)
    ]
    assert_close(*(Group(folder).logits(steps=STEPS) for folder in folders), within=0)


def test_a_float_head_is_quantised_beside_saved_layers(saved):
    folder, expected = saved("fp8-tensor")
    groups = [Group(folder, 2, quantize_head=head) for head in (None, "int8")]
    sizes = [sum(model.weight_bytes for model in group.models) for group in groups]
    assert sizes[0] - sizes[1] == 301 * (256 * 3 - 4)
    assert_close(logprobs(groups[1].logits(steps=STEPS)), expected, within=0.3)


def test_transformers_never_holds_a_quantised_matrix_in_floats(saved, tmp_path):
    folder = changed(saved, "deepseek-fp8", tmp_path)
    edit_config(folder, dtype="bfloat16")  # though its norms are float32
    config = ModelConfig(folder=folder)
    model, _ = build(config, resolve(config), CheckpointTensors.open(folder))
    matrices = [p for name, p in model.named_parameters() if "_proj" in name]
    assert len(matrices) == 10
    assert all(matrix.untyped_storage().nbytes() == 4 for matrix in matrices)
