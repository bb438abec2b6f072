import json

import pytest

from shardline_launcher.cli import shardline_parser
from tests.launcher.test_placement import LLAMA_3_70B

MIXTRAL = LLAMA_3_70B | {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(line, config=LLAMA_3_70B):
        (tmp_path / "config.json").write_text(json.dumps(config))
        words = ["plan", "--model-id", str(tmp_path), *line.split()]
        arguments = shardline_parser().parse_args(words)
        status, printed = arguments.run(arguments), capsys.readouterr().out
        return status, json.loads(printed) if "--json" in words else printed

    return plan


def test_70b_on_four_cards(plan):
    status, made = plan("--gpu h100 --num-shard 4 --json")
    assert (status, made["fits"], made["computed"]) == (0, True, True)
    weights = sum(rank["weights_bytes"] for rank in made["ranks"])
    assert weights == pytest.approx(2 * 70_553_706_496, rel=1e-3)  # Meta's count of parameters
    for rank in made["ranks"]:
        assert 0.99 < sum(rank.values()) / made["available_bytes"] <= 1
        assert rank["cache_bytes"] == (made["cache_tokens"] + 16) * 80 * 2 * 2 * 128 * 2
    assert made["longest_sequences"] == made["cache_tokens"] // 8192
    assert made["decode_tokens_per_second_bound"] == pytest.approx(3350 / (139 / 4), rel=0.01)
    assert f"holds {made['cache_tokens']:,} tokens" in plan("--gpu H100 --num-shard 4")[1]


def test_a_token_reads_only_its_own_experts(plan):
    _, made = plan("--gpu H200 --json", MIXTRAL)
    assert made["decode_bytes"] == pytest.approx(2 * 12.9e9, rel=0.02)  # Mistral's active count


@pytest.mark.parametrize(
    "line",
    [
        "--gpu-memory 24GB --num-shard 2 --quantize bitsandbytes-nf4",
        "--gpu A10G --num-shard 2 --quantize bitsandbytes-nf4",
        "--gpu H100 --max-total-tokens 8192",
        "--gpu-memory 9GiB",
    ],
)
def test_what_does_not_fit_comes_with_set_ups_that_do(plan, line):
    status, made = plan(f"{line} --json")
    assert (status, made["fits"]) == (1, False)
    assert made["remedies"]
    text = plan(line)[1]
    for remedy in made["remedies"]:
        assert plan(f"{line} {remedy}")[0] == 0
        assert remedy in text


@pytest.mark.parametrize("line", ["--gpu-memory 80", "--gpu-memory 0GB", "--bandwidth nan"])
def test_a_bad_figure_is_named(plan, capsys, line):
    with pytest.raises(SystemExit):
        plan(line)
    assert f"argument {line.split()[0]}" in capsys.readouterr().err
