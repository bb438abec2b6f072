import math

import pytest
import torch

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_shards.layers.positions import cos_and_sin
from tests.checkpoints import edit_config, oracle, oracle_logits
from tests.shards.models.harness import PROMPTS, Group, assert_close, expected_logits

LONGEST = max(PROMPTS, key=len)
TRAINED = {"original_max_position_embeddings": 32}
LONGROPE = {
    "short_factor": [1 + i / 50 for i in range(24)],
    "long_factor": [1 + i / 2 for i in range(24)],
}


def scaled(editable, family, scaling, **changes):
    """A checkpoint whose config has the old spelling, as most published ones do."""
    folder, _ = editable(family)
    changes = {"rope_theta": 500, "rope_scaling": scaling, **changes}
    edit_config(folder, without=["rope_parameters"], **changes)
    return folder


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 4},
        {
            "rope_type": "llama3",
            "factor": 8,
            "low_freq_factor": 1,
            "high_freq_factor": 4,
            **TRAINED,
        },
        {"type": "yarn", "factor": 4.0, **TRAINED},
        {"rope_type": "yarn", "factor": 4.0, "beta_fast": 4, "truncate": False, **TRAINED},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 1.3, **TRAINED},
    ],
)
def test_fixed_scaling_in_either_spelling(editable, scaling):
    folder = scaled(editable, "llama", scaling)
    model = oracle(folder)
    expected = expected_logits(model)
    assert_close(Group(folder).logits(), expected)
    model.config.save_pretrained(folder)
    assert "rope_parameters" in (folder / "config.json").read_text()
    assert_close(Group(folder).logits(), expected)


def test_yarns_attn_factor_multiplies_the_usual_gain(editable):
    """DeepSeek-R1-0528-Qwen3-8B's value is 1 / (1 + 0.1 ln 4), which cancels the gain."""
    yarn = {"rope_type": "yarn", "factor": 4.0, **TRAINED}
    folder = scaled(editable, "qwen3", yarn | {"attn_factor": 0.8782488562869419})
    found = Group(folder).logits()
    edit_config(folder, rope_scaling=yarn | {"attention_factor": 1.0})
    assert_close(found, expected_logits(oracle(folder)))


@pytest.mark.parametrize("impl", ["native", "transformers"])
@pytest.mark.parametrize(
    ("family", "scaling", "changes"),
    [
        ("llama", {"type": "dynamic", "factor": 4.0}, {"max_position_embeddings": 32}),
        ("phi3", {"type": "longrope", **LONGROPE}, TRAINED | {"partial_rotary_factor": 0.75}),
    ],
)
def test_scaling_that_follows_length_is_fixed_for_the_longest_allowed(
    editable, family, scaling, changes, impl
):
    folder = scaled(editable, family, scaling, **changes)
    group, short = Group(folder, impl=impl), LONGEST[:20]
    as_short, as_long = (oracle_logits(oracle(folder), prompt) for prompt in (short, LONGEST))
    assert (as_short - as_long[:20]).abs().max() > 0.01
    assert_close(group.logits([short], [(19,), (1,)], max_positions=32), [as_short])
    assert_close(group.logits([LONGEST], [(20,), (49,), (1,)], len(LONGEST)), [as_long])


@pytest.mark.parametrize("impl", ["native", "transformers"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("kind", [None, "linear", "dynamic"])
def test_the_flags_act_as_the_config_would(editable, family, kind, impl):
    folder, _ = editable(family)
    edit_config(folder, max_position_embeddings=32)
    flags = {"rope_scaling": kind, "rope_factor": 3.0, "impl": impl}
    assert describe_model(ModelConfig(folder=folder, **flags), 1).max_positions == 96
    found = Group(folder, **flags).logits([LONGEST], [(30,), (40,)])
    edit_config(folder, rope_scaling={"rope_type": kind or "linear", "factor": 3.0})
    assert_close(found, [oracle_logits(oracle(folder), LONGEST)])


@pytest.mark.parametrize(
    ("family", "flags", "complaint"),
    [
        ("gpt2", {"rope_scaling": "linear"}, "no rotary embedding"),
        ("llama", {"rope_factor": 0.5}, "--rope-factor must be at least 1"),
        ("llama", {"rope_factor": float("nan")}, "--rope-factor must be at least 1"),
    ],
)
def test_flags_that_cannot_apply_are_refused(tiny, family, flags, complaint):
    with pytest.raises(SetupError, match=complaint):
        describe_model(ModelConfig(folder=tiny(family)[0], **flags), 1)


def test_the_flags_keep_what_else_a_models_rotary_parameters_hold(tiny):
    def last(family, **flags):
        return describe_model(ModelConfig(folder=tiny(family)[0], **flags), 1).spec.attentions[-1]

    assert (temperature := last("ministral3").temperature)
    assert last("ministral3", rope_factor=2).temperature == temperature
    halved = [speed / 2 for speed in last("gemma4_text").rope.speeds]
    assert last("gemma4_text", rope_factor=2).rope.speeds == pytest.approx(halved)


def test_the_tables_are_rounded_as_the_c_librarys_are():
    sizes = 10 ** torch.linspace(-6, 8, 20_000)
    angles = torch.cat([sizes, torch.arange(5000.0), torch.arange(5000) * (math.pi / 2)])
    for found, function in zip(cos_and_sin(angles), (math.cos, math.sin), strict=True):
        expected = torch.tensor([function(angle) for angle in angles.tolist()])
        torch.testing.assert_close(found, expected, atol=1e-12, rtol=2**-23)
        assert (found == expected).float().mean() > 0.9
