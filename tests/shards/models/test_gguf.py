"""GGUF files, against transformers on the weights that the `gguf` package unpacks."""

import functools

import gguf
import numpy as np
import pytest
import torch

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.formats.gguf import FLOAT_TYPES, TYPES, marker, recognize
from shardline_checkpoint.hub import locate
from shardline_checkpoint.layout import Piece, Projection
from shardline_checkpoint.options import Options
from shardline_shards.backends.packed import dequantize
from shardline_shards.weights import formats
from shardline_shards.weights.tensors import CheckpointTensors
from shardline_shards.worker.self_check import check
from tests import gguf_files
from tests.checkpoints import make_checkpoint, oracle
from tests.gguf_files import FAMILIES, quantize, unpacked, write_gguf
from tests.shards.models.harness import (
    BACKENDS,
    PROMPTS,
    Group,
    assert_close,
    expected_logits,
    make_backend,
)

scratch = gguf_files.scratch
BLOCK_TYPES = [kind for kind in TYPES if kind not in FLOAT_TYPES]


def served(path):
    return locate(str(path), None, None).folder


def logprobs(logits):
    return [rows.log_softmax(-1) for rows in logits]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return functools.cache(
        lambda family: make_checkpoint(tmp_path_factory.mktemp(family), family, **FAMILIES[family])
    )


@pytest.fixture(scope="module")
def mixed(original, tmp_path_factory):
    """family -> a file whose matrices take every type in turn, and transformers' logprobs."""

    @functools.cache
    def make(family):
        place, first = tmp_path_factory.mktemp("gguf"), list(FAMILIES).index(family)
        path = write_gguf(original(family), place / "m.gguf", TYPES[first:] + TYPES[:first])
        model = oracle(unpacked(original(family), [path], place / "unpacked"))
        return served(path), logprobs(expected_logits(model))

    return make


@pytest.mark.parametrize("columns", [range(768), range(64, 320), range(256, 768), range(736, 768)])
@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_any_slice_of_any_blocks_has_the_bits_that_gguf_unpacks(kind, columns):
    random = np.random.default_rng(0)
    blocks = quantize(random.standard_normal((6, 768), np.float32), kind, random)
    expected = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    form = recognize(Options({"types": {"m": kind}, "interleaved": {}})).of("m", "layer")
    tensors = CheckpointTensors.of({"m" + marker(kind): torch.from_numpy(blocks)})
    piece = Piece("m", 6, range(1, 5))
    found = formats.read(form, tensors, piece, Projection((piece,), 768, columns))
    assert np.array_equal(dequantize(found), expected[1:5, columns.start : columns.stop])
    assert found.nbytes == form.matrix_bytes(4, 768, columns, 2)
    if len(columns) > 32:
        assert found.nbytes <= 1.15 * blocks[1:5].nbytes * len(columns) / 768


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_transformers_logprobs(mixed, family, ranks):
    backend = BACKENDS[(ranks + list(FAMILIES).index(family)) % 2]  # each family has both
    folder, expected = mixed(family)
    assert_close(logprobs(Group(folder, ranks, backend).logits()), expected, within=1e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_neither_load_nor_shards_change_a_bit(mixed, family):
    together = Group(mixed(family)[0], 2, "cpu").logits()[1]
    alone = Group(mixed(family)[0], 1, "cpu").logits([PROMPTS[1]], [(60,)] + [(1,)] * 10)[0]
    assert torch.equal(together, alone)


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_stay_packed_and_the_launcher_knows_their_size(original, tmp_path, backend):
    path = write_gguf(original("mistral"), tmp_path / "m.gguf", BLOCK_TYPES)
    on_disk = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    held = [model.weight_bytes for model in Group(served(path), 2, backend).models]
    assert on_disk <= sum(held) <= 1.15 * on_disk
    if backend == "reference":
        assert describe_model(ModelConfig(folder=served(path)), 2).weight_bytes == tuple(held)


def test_a_split_file_is_the_same_model(original, mixed, tmp_path):
    options = {"split_max_tensors": 12, "small_first_shard": True}
    first = write_gguf(original("llama"), tmp_path / "m.gguf", TYPES, **options)
    last = max(tmp_path.glob("*.gguf"))
    assert last.name == "m-00004-of-00004.gguf"
    assert served(first) == served(last) == served(tmp_path)
    assert_close(Group(served(last)).logits(), Group(mixed("llama")[0]).logits(), within=0)


def test_the_self_check_tries_each_type_of_the_file(mixed):
    form = describe_model(ModelConfig(folder=mixed("llama")[0]), 1).format
    faults = dict(check(make_backend("cpu"), form))
    assert {f"{kind} product" for kind in BLOCK_TYPES} <= faults.keys()
    assert not any(faults.values())


def test_a_file_that_changes_before_it_loads_is_refused(original, tmp_path):
    folder = served(write_gguf(original("llama"), tmp_path / "m.gguf"))
    write_gguf(original("llama"), tmp_path / "m.gguf", metadata={"llama.rope.freq_base": 5e5})
    with pytest.raises(SetupError, match=r"m\.gguf has changed since"):
        Group(folder)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "no tensor layers.1.mlp.up_proj"),
        ({"metadata": {"llama.block_count": 1}}, "no place for layers.1"),
        ({"metadata": {"llama.feed_forward_length": 512}}, "has shape"),
    ],
)
def test_tensors_that_disagree_with_the_metadata_are_refused(
    original, tmp_path, changes, complaint
):
    path = write_gguf(original("llama"), tmp_path / "m.gguf", ["Q4_0"], **changes)
    with pytest.raises(SetupError, match=complaint):
        Group(served(path))
