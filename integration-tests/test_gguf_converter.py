"""Files that llama.cpp's own converter, quantiser and splitter make. Run with `make test-gguf`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
from servers import SMOL
from tokenizers import Tokenizer

from shardline_checkpoint.gguf.header import Source, read_header
from shardline_checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from shardline_checkpoint.gguf.tokenizer import tokenizer_files
from shardline_checkpoint.hub import download_weights, locate
from shardline_checkpoint.options import Options
from tests import gguf_files
from tests.checkpoints import make_checkpoint, oracle, oracle_logits
from tests.gguf_files import FAMILIES, add_metadata, texts, train_sentencepiece, unpacked
from tests.shards.models.harness import PROMPTS, Group, assert_close

pytestmark = pytest.mark.long
scratch = gguf_files.scratch
RUNS = [("reference", 1), ("cpu", 1), ("cpu", 2), ("cpu", 3)]
MIXTURES = ["Q4_K_M", "Q2_K", "Q3_K_M", "Q5_K_M", "Q6_K", "Q4_1", "Q5_0", "Q5_1"]


@pytest.fixture(scope="module")
def source():
    assert os.environ.get("LLAMA_CPP"), "set LLAMA_CPP to a copy of llama.cpp's source"
    assert shutil.which("llama-quantize"), "put llama.cpp's programs on PATH"
    return Path(os.environ["LLAMA_CPP"])


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def convert(source, folder, path, kind):
    script = source / "convert_hf_to_gguf.py"
    run(sys.executable, script, folder, "--outtype", kind, "--outfile", path)
    return path


def download(model_id):
    download_weights(checkpoint := locate(model_id, None, None))
    return checkpoint.folder


def assert_serves(path, folder, runs=RUNS, oracle_dtype=torch.float32):
    model, served = oracle(folder).to(oracle_dtype), locate(str(path), None, None).folder
    expected = [oracle_logits(model, prompt).log_softmax(-1).float() for prompt in PROMPTS]
    for backend, ranks in runs:
        found = [rows.log_softmax(-1) for rows in Group(served, ranks, backend).logits()]
        assert_close(found, expected, within=1e-3)


def assert_same_tokens(path, folder):
    found, original = (
        Tokenizer.from_file(str(each / "tokenizer.json"))
        for each in (locate(str(path), None, None).folder, folder)
    )
    for text in texts(3000):
        marked = f"{text}<|im_end|>{text}<|endoftext|>"
        assert found.encode(marked).ids == original.encode(marked).ids


def rebuilt(metadata):
    return Tokenizer.from_str(json.dumps(tokenizer_files(Options(metadata))["tokenizer.json"]))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(source, tmp_path, family):
    folder = tmp_path / "original"
    if family in ("gpt2", "qwen3_moe"):  # for these the converter takes only a BPE that it knows
        make_checkpoint(folder, family, vocab_size=50_257, **FAMILIES[family])
        shutil.copyfile(
            download("openai-community/gpt2") / "tokenizer.json", folder / "tokenizer.json"
        )
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    else:
        make_checkpoint(folder, family, vocab_size=400, **FAMILIES[family])
        (folder / "tokenizer.json").unlink()
        (folder / "tokenizer.model").write_bytes(train_sentencepiece(400))
    floats = convert(source, folder, tmp_path / "f32.gguf", "f32")
    assert_serves(floats, folder, RUNS[:1])
    if family == "gpt2":
        assert_same_tokens(floats, folder)
    for kind in MIXTURES if family == "llama" else MIXTURES[:1]:
        run("llama-quantize", floats, path := tmp_path / f"{kind}.gguf", kind, 1)
        run("llama-gguf-split", "--split-max-tensors", 16, path, tmp_path / f"split-{kind}")
        first = min(tmp_path.glob(f"split-{kind}-*"))
        assert_serves(first, unpacked(folder, [path], tmp_path / kind))


def test_smollm2(source, tmp_path):
    floats = convert(source, folder := download(SMOL), tmp_path / "f16.gguf", "f16")
    assert_same_tokens(floats, folder)
    for kind in ("Q8_0", "Q4_0", "Q4_K_M"):
        run("llama-quantize", floats, path := tmp_path / f"{kind}.gguf", kind, 1)
        # At this depth transformers' own float32 is up to 1e-3 from its float64.
        assert_serves(path, unpacked(folder, [path], tmp_path / kind), RUNS[1:], torch.float64)


@pytest.mark.parametrize(
    "name",
    ["llama-spm", "llama-bpe", "qwen2", "phi-3", "gpt-2", "starcoder", "refact", "deepseek-coder"],
)
def test_published_vocabularies_give_the_ids_that_their_own_tokenizers_gave(source, name):
    path = source / "models" / f"ggml-vocab-{name}.gguf"
    found = rebuilt(read_header(Source.on_disk(path)).metadata)
    inputs = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(inputs, Path(f"{path}.out").read_text().splitlines(), strict=True):
        assert found.encode(text, add_special_tokens=False).ids == list(map(int, line.split()))


@pytest.mark.parametrize("name", [*PRE_TOKENIZERS, "llama-spm"])
def test_text_is_cut_as_llama_cpp_cuts_it(source, tmp_path, name):
    path = source / "models" / f"ggml-vocab-{'llama-bpe' if name in PRE_TOKENIZERS else name}.gguf"
    metadata = read_header(Source.on_disk(path)).metadata | {"tokenizer.ggml.pre": name}
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    add_metadata(writer, {key: value for key, value in metadata.items() if "tokenizer." in key})
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    # Its patterns for these tell upper case from lower only in ASCII.
    ascii_only = name in ("tekken", "gpt-4o")
    text = "x".join(each for each in texts(1000) if each.isascii() or not ascii_only)
    (tmp_path / "text").write_bytes(text.encode())
    found = run("llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape")
    assert rebuilt(metadata).encode(text).ids == json.loads(found)
