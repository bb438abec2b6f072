"""What every family must do. A new one needs only an entry in NATIVE_FAMILIES."""

import json
import shutil

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.families.vendors import FAMILIES
from shardline_checkpoint.resolve import resolve
from shardline_shards.backends.base import Backend
from shardline_shards.inputs.batch import Batch
from tests.checkpoints import NATIVE_FAMILIES, OTHER_FAMILIES, make_checkpoint, oracle
from tests.shards.models.harness import (
    BACKENDS,
    PROMPTS,
    Group,
    assert_close,
    cache_bytes_per_token,
    expected_logits,
)

QUICK = [(1, "reference"), (4, "cpu")]  # `make parity` runs the others too
SETUPS = [
    pytest.param(ranks, backend, marks=() if (ranks, backend) in QUICK else pytest.mark.long)
    for ranks in (1, 2, 4)
    for backend in BACKENDS
]


@pytest.mark.parametrize(("ranks", "backend"), SETUPS)
@pytest.mark.parametrize("family", NATIVE_FAMILIES | OTHER_FAMILIES)
def test_a_family_gives_transformers_logits(tiny, family, ranks, backend):
    folder, expected = tiny(family)
    group = Group(folder, ranks, backend)
    assert group.models[0].impl == ("native" if family in NATIVE_FAMILIES else "transformers")
    assert_close(group.logits(), expected)


@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_on_the_cpu_backend_a_row_depends_on_neither_its_batch_nor_the_shards(tiny, family):
    alone, sharded = (Group(tiny(family)[0], n, "cpu", dtype="bfloat16") for n in (1, 3))
    assert sharded.models[0].bit_exact
    for prompt, mixed in zip(PROMPTS, sharded.logits(), strict=True):
        assert torch.equal(alone.logits([prompt], [(len(prompt),)])[0], mixed)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [
        ("llama", 2, {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3}),
        ("llama", 5, {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3}),
        ("llama", 3, {"intermediate_size": 100, "num_key_value_heads": 1, "hidden_act": "gelu"}),
        ("gpt2", 3, {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
        ("gpt2", 1, {"scale_attn_weights": False, "n_inner": None, "hidden_size": 64}),
        ("qwen3_moe", 2, {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3_moe", 1, {"use_sliding_window": True, "sliding_window": 9}),
        ("gemma2", 1, {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    ],
)
def test_uneven_shapes_and_rare_options(tmp_path, family, ranks, options, backend):
    folder = make_checkpoint(tmp_path, family, **options)
    assert_close(Group(folder, ranks, backend).logits(), expected_logits(oracle(folder)))


def relabelled(folder, copy, change):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(change(config)))
    return copy


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config | {"model_type": "kimi_k2"},
        lambda config: {
            "model_type": "kimi_k25",
            "text_config": config | {"model_type": "kimi_k2"},
        },
    ],
)
def test_kimi_is_deepseek_under_another_name(tiny, tmp_path, change):
    folder, expected = tiny("deepseek_v3")
    assert_close(Group(relabelled(folder, tmp_path, change)).logits(), expected)


def test_transformers_takes_over_only_for_an_option_that_it_implements(tiny, tmp_path):
    def spec(**options):
        folder = relabelled(tiny("deepseek_v3")[0], tmp_path, lambda config: config | options)
        return resolve(ModelConfig(folder=folder)).spec

    assert spec(hidden_act="mish") is None
    for key, value in {"scoring_func": "softmax", "clip_qkv": 8}.items():
        with pytest.raises(SetupError, match=key):
            spec(**{key: value})


# The defaults of glm4_moe are no model: they rotate 21 channels, which do not pair up.
@pytest.mark.parametrize("family", sorted(set(FAMILIES) & set(CONFIG_MAPPING) - {"glm4_moe"}))
def test_an_empty_config_means_what_transformers_writes_for_it(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    spelled_out = resolve(ModelConfig(folder=tmp_path)).spec
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    assert resolve(ModelConfig(folder=tmp_path)).spec == spelled_out


@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_the_launcher_is_told_what_each_rank_will_hold(tiny, family):
    folder, _ = tiny(family)
    facts = describe_model(ModelConfig(folder=folder, dtype="bfloat16"), 3)
    models = Group(folder, 3, dtype="bfloat16").models
    assert facts.weight_bytes == tuple(model.weight_bytes for model in models)
    assert facts.cache_bytes_per_token == tuple(cache_bytes_per_token(model) for model in models)
    assert facts.vocab_size == models[0].vocab_size


@pytest.mark.parametrize("family", ["llama", "qwen2", "mixtral"])
def test_a_rank_holds_only_its_share(tiny, family):
    folder, _ = tiny(family)
    whole = sum(parameter.nbytes for parameter in oracle(folder).parameters())
    assert Group(folder).models[0].weight_bytes == whole  # so a tied head is held once
    assert whole <= sum(model.weight_bytes for model in Group(folder, 2).models) < 1.01 * whole


@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_only_a_replayable_model_keeps_its_hands_off_the_activations(tiny, family):
    """Give the model a backend whose results are not tensors at all."""
    group = Group(tiny(family)[0])
    model = group.models[0]
    model.allocate([1] * len(model.cache_groups), 16)

    class Opaque:
        def __iter__(self):  # some operations give two results
            return iter((Opaque(), Opaque()))

        def __getitem__(self, index):
            return Opaque()

    for operation in Backend.__abstractmethods__:
        setattr(group.backends[0], operation, lambda *_, **__: Opaque())
    group.collectives[0].sum = lambda _: Opaque()
    batch = type("OpaqueBatch", (), dict.fromkeys(Batch.__slots__, Opaque()))
    batch.images = batch.halves = None  # only a plain batch is replayed
    try:
        model.forward(batch)
        touched = False
    except AttributeError:
        touched = True
    assert model.replayable == (not touched)
