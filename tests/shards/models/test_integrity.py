"""Files that disagree, are stale or go away, and models that are refused before their download."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.encoders import read_layout
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.fingerprint import all_weight_files, fingerprint
from shardline_checkpoint.resolve import resolve
from shardline_launcher.processes.held import HeldCheckpoint
from shardline_shards.encoders.model import EncoderModel
from shardline_shards.models.transformers_backend import preflight
from tests.checkpoints import OTHER_FAMILIES, edit_config, oracle
from tests.encoder_checkpoints import make_embedder
from tests.shards.models.harness import Group, assert_close, expected_logits

IMPLS = ["native", "transformers"]
MATRIX = "model.layers.0.mlp.down_proj.weight"


def split_with_a_stale_copy(folder, name, stale_file="b"):
    """Returns the index's map, which gives `name` to the other of the two files."""
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    right = {name: tensors[name]}
    files = {stale_file: tensors | {name: -tensors[name]}, "ba"[stale_file == "b"]: right}
    for file, held in files.items():
        save_file(held, folder / f"{file}.safetensors", {"format": "pt"})
    places = {key: f"{file}.safetensors" for file, held in files.items() for key in held}
    write_index(folder, places)
    return places


def write_index(folder, places):
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def hold(folder, tmp_path_factory):
    held = HeldCheckpoint(folder, tmp_path_factory.mktemp("held"))
    held.copy_small_files()
    held.hold_weights()
    return held.folder


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("stale_file", "ab")
def test_the_index_decides(editable, impl, stale_file):
    folder, expected = editable()
    split_with_a_stale_copy(folder, MATRIX, stale_file)
    assert_close(Group(folder, impl=impl).logits(), expected)


def test_an_index_that_does_not_describe_its_files_is_refused(editable):
    folder, _ = editable()
    places = split_with_a_stale_copy(folder, MATRIX)
    write_index(folder, places | {"model.norm.weight": "a.safetensors"})
    with pytest.raises(
        SetupError, match=r"gives model.norm.weight to a.safetensors, but it is in b"
    ):
        Group(folder)
    write_index(folder, {"absent": places.pop(MATRIX)} | places)
    with pytest.raises(SetupError, match=f"gives {MATRIX} to no file"):
        Group(folder)


@pytest.mark.parametrize("impl", IMPLS)
@pytest.mark.parametrize("sizes", [("1GB", "1MB"), ("1MB", "1GB")])
def test_a_model_saved_over_another_and_then_deleted(tiny, tmp_path, tmp_path_factory, impl, sizes):
    folder, expected = tiny("llama")
    old = oracle(folder)
    old.lm_head.weight.data = -old.lm_head.weight.data
    old.save_pretrained(tmp_path, max_shard_size=sizes[0])
    oracle(folder).save_pretrained(tmp_path, max_shard_size=sizes[1])
    held, before = hold(tmp_path, tmp_path_factory), fingerprint(tmp_path)
    shutil.rmtree(tmp_path)
    assert_close(Group(held, impl=impl).logits(), expected)
    assert fingerprint(held) == before


@pytest.mark.parametrize("stale", [False, True])
def test_an_encoder_outlives_its_files(tmp_path, tmp_path_factory, stale):
    folder, ids = make_embedder(tmp_path, head=True), torch.tensor([[2, 7, 8, 3]])
    mask = torch.ones_like(ids)
    theirs = SentenceTransformer(str(folder))({"input_ids": ids, "attention_mask": mask})
    if stale:
        split_with_a_stale_copy(folder, "embeddings.word_embeddings.weight")
    held = hold(folder, tmp_path_factory)
    shutil.rmtree(folder)
    model = EncoderModel(
        ModelConfig(folder=held), read_layout(held), torch.device("cpu"), "float32"
    )
    files = all_weight_files(held)
    assert len(files) == 2 + stale
    for path in files:
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert_close(model(ids, ids * 0, mask), theirs["sentence_embedding"], within=1e-5)


def test_an_option_that_transformers_ignores_is_ignored_and_named(editable):
    folder, expected = editable()
    new = {"trained_on": "many GPUs", "release": {"stage": 2}}
    edit_config(folder, **new, rope_interleaved=False, sliding_window=10**6)
    assert resolve(ModelConfig(folder=folder)).spec.ignored_options == tuple(new)
    assert_close(expected_logits(oracle(folder)), expected)
    assert_close(Group(folder).logits(), expected)
    edit_config(folder, auto_map={"AutoModelForCausalLM": "code.Model"})
    (folder / "code.py").write_text("stage = self.config.release")
    with pytest.raises(SetupError, match=r"`release`.*--trust-remote-code"):
        resolve(ModelConfig(folder=folder))


def check_early(folder, shards=1):
    config = ModelConfig(folder=folder, impl="transformers")
    if describe_model(config, shards).spec is None:
        preflight.check(config, shards)


@pytest.mark.parametrize(
    ("family", "shards", "complaint"),
    [
        ("bloom", 1, "attention interface"),
        ("gpt_oss", 1, "sinks"),
        ("llama4_text", 1, "chunked_attention"),
        ("opt", 2, "--num-shard 1"),
        ("opt", 1, None),
        *((family, 1, None) for family in OTHER_FAMILIES),
    ],
)
def test_a_config_alone_shows_what_transformers_cannot_run(tmp_path, family, shards, complaint):
    AutoConfig.for_model(family, num_hidden_layers=2).save_pretrained(tmp_path)
    if complaint is None:
        return check_early(tmp_path, shards)
    with pytest.raises(SetupError, match=complaint):
        check_early(tmp_path, shards)
    edit_config(tmp_path, model_type="of_tomorrow")
    with pytest.raises(SetupError, match="does not know it"):
        check_early(tmp_path)
    return None
