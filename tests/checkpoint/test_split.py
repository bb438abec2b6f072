import json
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig, LlamaForCausalLM

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats.base import WeightFormat
from shardline_checkpoint.model_layout import Layout
from shardline_checkpoint.resolve import resolve
from shardline_checkpoint.split import HeadShare, split, split_heads

LLAMA_3_70B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500_000.0,
    "torch_dtype": "bfloat16",
}
seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.integers(16, 5000), st.integers(1, 16))
def test_a_split_covers_its_length_evenly_and_on_edges_where_it_can(length, parts):
    shares = split(length, parts)
    assert [i for share in shares for i in share] == list(range(length))
    assert len(shares) == parts and all(shares)
    assert max(map(len, shares)) - min(map(len, shares)) <= 64
    if length >= 64 * parts:
        assert all(share.start % 64 == 0 for share in shares)


@seeded
@given(st.integers(1, 12), st.integers(1, 8), st.sampled_from([16, 64, 80, 96, 128]), st.data())
def test_every_head_has_one_rank_which_also_has_its_kv_head(kv_heads, group, size, data):
    heads = kv_heads * group
    shares = split_heads(heads, kv_heads, size, data.draw(st.integers(1, heads)))
    assert [head for share in shares for head in share.heads] == list(range(heads))
    for share in shares:
        local_group, spare = divmod(len(share.heads), len(share.kv_heads))
        assert spare == 0
        for i, head in enumerate(share.heads):
            assert share.kv_heads[i // local_group] == head // group


@pytest.mark.parametrize("ranks", [2, 3, 7])
def test_cuts_follow_a_formats_group_size(tmp_path, ranks):
    values = LLAMA_3_70B | {"num_key_value_heads": 64, "head_dim": 64, "intermediate_size": 11_008}
    (tmp_path / "config.json").write_text(json.dumps(values))
    spec = resolve(ModelConfig(folder=tmp_path)).spec
    for rank in range(ranks):
        for projection in Layout(spec, rank, ranks, 256).projections():
            assert projection.columns.start % 256 == projection.columns.stop % 256 == 0
    with pytest.raises(SetupError, match="blocks of 256, and this many shards would cut"):
        for projection in Layout(spec, 0, ranks).projections():
            WeightFormat(group_size=256).check_cut(projection)


def test_nine_heads_with_three_kv_heads_on_two_ranks():
    assert split_heads(9, 3, 64, 2) == [
        HeadShare(range(6), range(2)),
        HeadShare(range(6, 9), range(2, 3)),
    ]


def test_heads_of_96_go_in_pairs_to_stay_on_block_edges():
    assert [len(share.heads) for share in split_heads(32, 32, 96, 3)] == [12, 10, 10]


def test_more_ranks_than_heads_is_refused():
    with pytest.raises(SetupError, match=r"9 attention heads.*10 shards"):
        split_heads(9, 3, 64, 10)


@pytest.fixture(scope="module")
def seventy(tmp_path_factory):
    """The folder, with no weights in it, and the shape of each of transformers' parameters."""
    folder = tmp_path_factory.mktemp("70b")
    (folder / "config.json").write_text(json.dumps(LLAMA_3_70B))
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder))
    shapes = {
        name.removeprefix("model.").removesuffix(".weight"): parameter.shape
        for name, parameter in model.named_parameters()
    }
    assert sum(shape.numel() for shape in shapes.values()) == 70_553_706_496
    return folder, shapes


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_llama_3_70b_is_cut_into_equal_slices_that_tile_each_matrix(seventy, ranks):
    folder, shapes = seventy
    spec = resolve(ModelConfig(folder=folder)).spec
    seen = Counter()
    for rank in range(ranks):
        for projection in Layout(spec, rank, ranks).projections():
            for piece in projection.pieces:
                outputs, inputs = shapes[piece.name]
                assert (piece.outputs, projection.inputs) == (outputs, inputs)
                by_columns = piece.name.endswith(("o_proj", "down_proj"))
                cut, whole = (piece.rows, projection.columns)[:: -1 if by_columns else 1]
                length, other = (outputs, inputs)[:: -1 if by_columns else 1]
                assert whole == range(other)
                assert abs(len(cut) - length / ranks) <= (32 if length == 128_256 else 0)
                assert cut.start == seen[piece.name] and cut.start % 64 == 0
                seen[piece.name] = cut.stop
    assert seen == {
        name: shape[name.endswith(("o_proj", "down_proj"))]
        for name, shape in shapes.items()
        if len(shape) == 2
    }


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize(
    ("quantize", "bits"), [(None, 16), ("bitsandbytes", 8), ("bitsandbytes-nf4", 4 + 32 / 64)]
)
def test_llama_3_70b_memory_plan(seventy, ranks, quantize, bits):
    folder, shapes = seventy
    whole = sum(
        shape.numel() * (bits if name.endswith("_proj") else 16) / 8
        for name, shape in shapes.items()
    )
    facts = describe_model(ModelConfig(folder=folder, quantize=quantize), ranks)
    assert facts.dtype == "bfloat16"
    assert facts.weight_bytes == pytest.approx([whole / ranks] * ranks, rel=0.002)
    assert facts.cache_bytes_per_token == (80 * 2 * 8 * 128 * 2 // ranks,) * ranks
