"""Finding, reading and refusing GGUF files, on a disk and on a stand-in for the Hub."""

import json
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.files import local_weight_files
from shardline_checkpoint.gguf import header
from shardline_checkpoint.gguf.names import choose
from shardline_checkpoint.hub import download_weights, locate
from tests import gguf_files
from tests.checkpoint import test_hub
from tests.checkpoint.test_hub import FILES, MAIN, Hub, fail, names_in
from tests.checkpoints import make_checkpoint
from tests.gguf_files import FAMILIES, write_gguf

hub, scratch = test_hub.hub, gguf_files.scratch
IQ4_NL = {"blk.0.attn_v.weight": ("IQ4_NL", np.zeros((128, 144), np.uint8))}
PUBLISHED = [
    *("M-7B-Q4_K_M.gguf", "M-7B-Q4_K_S.gguf", "M-7B-Q2_K.gguf", "M-7B-Q2_K_L.gguf"),
    *("M-7B.q8_0.gguf", "M-7B-F16.gguf", "M-7B-UD-Q6_K.gguf", "M-7B-Q6_K.gguf", "m_q4_0.gguf"),
    *("BF16/M-7B-BF16-00001-of-00002.gguf", "BF16/M-7B-BF16-00002-of-00002.gguf"),
    *("M-7B-Q5_0-imat.gguf", "mmproj-F16.gguf", "M-7B-imatrix.gguf", "README.md"),
]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"), "llama", **FAMILIES["llama"])


@pytest.fixture(scope="module")
def whole(original, tmp_path_factory):
    return write_gguf(original, tmp_path_factory.mktemp("gguf") / "m-Q8_0.gguf", ["Q8_0"])


def folder_of(model_id, cache=None):
    return locate(str(model_id), None, cache).folder


def config_of(model_id):
    return json.loads((folder_of(model_id) / "config.json").read_text())


def test_the_head_is_what_the_gguf_package_reads(original, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_READ", 5)
    more = {"a.nested": [[1, 2], [3]], "a.float": 0.5, "a.flags": [True, False], "a.text": "进入"}
    path = write_gguf(original, tmp_path / "m.gguf", ["Q4_K", "BF16", "Q5_1"], more)
    found, expected = header.read_header(header.Source.on_disk(path)), gguf.GGUFReader(path)
    assert found.metadata.pop("a.nested") == [[1, 2], [3]]  # which its reader flattens
    assert found.metadata == {
        key: field.contents()
        for key, field in expected.fields.items()
        if not key.startswith(("GGUF.", "a.nested"))
    }
    assert found.tensors == {
        t.name: header.Stored(
            t.tensor_type.name,
            tuple(t.shape[::-1]),
            range(t.data_offset, t.data_offset + t.n_bytes),
        )
        for t in expected.tensors
    }


def test_damage_anywhere_in_the_head_is_a_message_and_never_a_crash(whole, tmp_path):
    data, random, refused = whole.read_bytes(), np.random.default_rng(0), 0
    end = gguf.GGUFReader(whole).data_offset
    (path := tmp_path / "m.gguf").write_bytes(data)
    for place in (*range(24), *random.integers(900, size=100), *random.integers(end, size=100)):
        damaged = bytearray(data[:end])
        damaged[place] ^= 1 << random.integers(8)
        with path.open("rb+") as file:
            file.write(damaged)
        try:
            folder_of(path)
        except SetupError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: b"", "truncated or damaged"),
        (lambda data: data[:500], "truncated or damaged"),
        (lambda data: data[:-100], r"truncated or damaged \(it has \d+ bytes"),
        (lambda data: b"<!DOCTYPE html>" * 9, "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda data: b"GGUF" + struct.pack("<I", 1) + data[8:], "version 1"),
        (lambda data: b"GGUF" + struct.pack(">I", 3) + data[8:], "big-endian"),
    ],
)
def test_a_file_that_is_not_whole_names_the_cause(whole, tmp_path, damage, complaint):
    (tmp_path / "m.gguf").write_bytes(damage(whole.read_bytes()))
    with pytest.raises(SetupError, match=complaint):
        folder_of(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("metadata", "tensors", "complaint"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture `mamba`.*only for llama"),
        ({}, IQ4_NL, "tensors in IQ4_NL.*such as Q4_K_M"),
        ({"general.type": "adapter"}, {}, "not a whole model.*`adapter`"),
        ({"llama.pooling_type": 3}, {}, "embedding and reranking models"),
        ({"llama.attention.causal": False}, {}, "must be causal"),
        ({"llama.attention.value_length": 32}, {}, "as long as keys"),
        ({"llama.attention.head_count": [4, 2]}, {}, "`llama.attention.head_count` to .4, 2"),
        ({"llama.block_count": None}, {}, "has no `llama.block_count`"),
        ({"llama.rope.scaling.type": "spiral"}, {}, "the kinds are"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, '"rwkv", but only'),
        ({"tokenizer.ggml.pre": "viking"}, {}, "`viking`.*Known are"),
        ({"tokenizer.ggml.pre": None}, {}, "does not say how its tokenizer cuts"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "for each of the 301 tokens"),
        ({}, {"output.bias": np.zeros(301, np.float32)}, "a tensor output.bias"),
        ({}, {"token_embd.weight": None}, "no token_embd.weight"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(original, tmp_path, metadata, tensors, complaint):
    path = write_gguf(original, tmp_path / "m.gguf", ["F16"], metadata, tensors)
    with pytest.raises(SetupError, match=complaint):
        folder_of(path)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"impl": "transformers"}, "Leave out --model-impl"),
        ({"quantize": "int4"}, "Leave out --quantize,"),
        ({"quantize_head": "int8"}, "Leave out --quantize-head"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(whole, flags, complaint):
    with pytest.raises(SetupError, match=complaint):
        describe_model(ModelConfig(folder=folder_of(whole), **flags), 1)


@pytest.mark.parametrize(
    ("name", "layers", "width", "heads", "size", "scalar"),
    [  # from Google's configs of the 9B or 12B model, and of the 27B
        ("gemma2", 42, 3584, 16, 256, 256),
        ("gemma2", 46, 4608, 32, 128, 144),
        ("gemma3", 48, 3840, 16, 256, 256),
        ("gemma3", 62, 5376, 32, 128, 168),
    ],
)
def test_gemmas_scale_follows_from_its_size(
    original, tmp_path, name, layers, width, heads, size, scalar
):
    sizes = {"block_count": layers, "embedding_length": width, "attention.head_count": heads}
    sizes |= {"attention.key_length": size, "feed_forward_length": 64, "context_length": 64}
    metadata = {f"{name}.{key}": value for key, value in sizes.items()}
    metadata |= {"general.architecture": name, f"{name}.attention.layer_norm_rms_epsilon": 1e-6}
    path = write_gguf(original, tmp_path / "m.gguf", metadata=metadata)
    assert config_of(path)["query_pre_attn_scalar"] == scalar


def test_a_file_needs_no_suffix_and_its_path_may_have_a_colon(whole, tmp_path):
    (tmp_path / "sha256:0f").symlink_to(whole)
    assert (
        config_of(tmp_path / "sha256:0f") == config_of(whole) == config_of(f"{whole.parent}:q8_0")
    )


def test_a_later_start_restores_what_was_cleared_away(whole):
    before = {path: path.read_bytes() for path in folder_of(whole).iterdir()}
    for path in before:
        path.unlink()
        assert {each: each.read_bytes() for each in folder_of(whole).iterdir()} == before


def test_the_parts_of_a_split_file_must_all_be_its_own(original, tmp_path):
    first = write_gguf(original, tmp_path / "m.gguf", split_max_tensors=20)
    (second := tmp_path / "m-00002-of-00002.gguf").unlink()
    for model_id in (first, tmp_path):
        with pytest.raises(SetupError, match=r"m-00002-of-00002\.gguf.* 2 parts"):
            folder_of(model_id)
    second.symlink_to(first)
    with pytest.raises(SetupError, match="do not belong together"):
        folder_of(first)
    with pytest.raises(SetupError, match="is one of 2 parts"):
        folder_of(first.rename(tmp_path / "renamed.gguf"))


def test_another_model_does_not_pay_for_the_gguf_package():
    code = "import sys, shardline_launcher.cli; sys.exit('gguf' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("q4_k_m", ["M-7B-Q4_K_M.gguf"]),
        ("Q2_K", ["M-7B-Q2_K.gguf"]),
        ("Q8_0", ["M-7B.q8_0.gguf"]),
        ("Q4_0", ["m_q4_0.gguf"]),
        ("Q5_0", ["M-7B-Q5_0-imat.gguf"]),
        ("F16", ["M-7B-F16.gguf"]),
        ("BF16", [name for name in PUBLISHED if name.startswith("BF16/")]),
        ("M-7B-Q6_K.gguf", ["M-7B-Q6_K.gguf"]),
    ],
)
def test_a_tag_means_one_model(tag, files):
    assert choose("acme/m", PUBLISHED, tag) == files


@pytest.mark.parametrize(("tag", "count"), [(None, 11), ("Q4_K", 11), ("Q6_K", 2)])
def test_each_choice_that_is_offered_works(tag, count):
    with pytest.raises(SetupError, match="Choose one, as in --model-id acme/m:") as refusal:
        choose("acme/m", PUBLISHED, tag)
    offered = str(refusal.value).partition("The choices are ")[2].removesuffix(".").split(", ")
    assert len({choose("acme/m", PUBLISHED, each)[0] for each in offered}) == count


@pytest.fixture(scope="module")
def published(original, whole, tmp_path_factory):
    """A repository as they are published, with a config.json that is not the files'."""
    place = tmp_path_factory.mktemp("published")
    (place / "F16").mkdir()
    write_gguf(original, place / "F16" / "m-F16.gguf", ["F16"], split_max_tensors=20)
    write_gguf(original, place / "m-IQ4_NL.gguf", tensors=IQ4_NL)
    files = {name: (place / name).read_bytes() for name in names_in(place)}
    return files | {whole.name: whole.read_bytes(), "config.json": b"{}"}


@pytest.fixture
def sent(published, monkeypatch):
    """Puts that repository on the Hub, which learns ranges. Lists the size of each file sent."""
    sizes, reply = [], Hub.reply

    def ranged(handler, status, body=b"", headers=None):
        if span := handler.headers.get("Range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        if handler.command == "GET" and handler.path.endswith(".gguf"):
            sizes.append(len(body))
        reply(handler, status, body, headers)

    monkeypatch.setitem(FILES, MAIN, published)
    monkeypatch.setattr(Hub, "reply", ranged)
    monkeypatch.setattr(header, "_FIRST_READ", 4096)
    return sizes


@pytest.mark.parametrize("tag", ["Q8_0", "F16"])
def test_the_head_comes_first_and_then_only_the_chosen_files(published, sent, tmp_path, tag):
    chosen = sorted(name for name in published if tag in name)
    checkpoint = locate(f"acme/open:{tag}", None, tmp_path)
    assert describe_model(ModelConfig(folder=checkpoint.folder), 2).quantize == "gguf"
    assert (checkpoint.sha, checkpoint.missing_files()) == (MAIN, chosen)
    assert 0 < sum(sent) < 40_000
    download_weights(checkpoint)
    assert sorted(names_in(tmp_path / "models--acme--open" / "snapshots" / MAIN)) == chosen
    found = [path.read_bytes() for path in local_weight_files(checkpoint.folder)]
    assert found == [published[name] for name in chosen]
    sent.clear()
    assert (folder_of(f"acme/open:{tag}", tmp_path), sent) == (checkpoint.folder, [])


def test_a_mirror_without_ranges_gives_the_same_model(published, whole, tmp_path, monkeypatch):
    monkeypatch.setitem(FILES, MAIN, {whole.name: published[whole.name]})
    monkeypatch.setattr(header, "_FIRST_READ", 4096)
    found = json.loads((folder_of("acme/open", tmp_path) / "config.json").read_text())
    assert found == config_of(whole)


@pytest.mark.parametrize(
    ("model_id", "complaint"),
    [
        ("acme/open", "has 3 GGUF models. Choose one.*The choices are F16, IQ4_NL, Q8_0"),
        ("acme/open:Q5_K_M", "no GGUF model tagged Q5_K_M.*The choices are"),
        ("acme/open:IQ4_NL", "acme/open/m-IQ4_NL.gguf has tensors in IQ4_NL"),
        ("acme/gated:Q8_0", "acme/gated is gated"),
    ],
)
def test_a_refusal_comes_before_the_download(sent, tmp_path, model_id, complaint):
    with pytest.raises(SetupError, match=complaint):
        folder_of(model_id, tmp_path)
    assert sum(sent) < 40_000


def test_a_busy_hub_is_asked_again_for_the_head(sent, tmp_path, monkeypatch):
    failed = fail(monkeypatch, 503, ".gguf", times=1)
    assert (folder_of("acme/open:Q8_0", tmp_path) / "tokenizer.json").is_file()
    assert failed


def test_offline_the_cache_serves_the_files_that_it_has(sent, tmp_path, monkeypatch):
    download_weights(online := locate("acme/open:F16", None, tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached = locate("acme/open:f16", None, tmp_path)
    assert (cached.folder, cached.sha) == (online.folder, MAIN)
    for other in ("acme/open:Q8_0", "acme/open"):
        with pytest.raises(SetupError, match="not wholly in the cache"):
            folder_of(other, tmp_path)


def test_ordinary_weights_come_first_unless_there_is_a_tag(whole, tmp_path, monkeypatch):
    monkeypatch.setitem(FILES, MAIN, FILES[MAIN] | {"model.gguf": whole.read_bytes()})
    assert "one.safetensors" in locate("acme/open", None, tmp_path).missing_files()
    assert locate("acme/open:model", None, tmp_path).missing_files() == ["model.gguf"]
