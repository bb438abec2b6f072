"""Real tokenizers give the ids and the text that their own libraries give."""

import base64
import json
import random
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import snapshot_download
from sentencepiece import SentencePieceProcessor
from servers import SMOL
from tiktoken import Encoding
from tokenizers import Tokenizer
from transformers import AutoTokenizer, TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter

from shardline_router.chat.codec import Codec
from shardline_router.text.long_texts import enough_of, excess

TEXT = "The  cat sat,\n\tdidn't it ? Crème 🦊猫 12345 <|im_end|> </s> Steps:\n\n1. Mix"
PLAIN = [
    "Steps:\n\n1. Mix",
    " 'The' camelCase it's HTTPServer 1234567 a.\n/b",
    "def f():\n        return  1\r\n\t\tx   ",
    "  Crème 🦊猫 नमस्ते",
    Path(random.__file__).read_text()[:6000],
]


def load(folder, vocab_size):
    flags = {"trust_remote_code": False, "tokenizer_config_path": None, "reasoning_parser": None}
    flags |= {"chat_template": None, "vision": None}
    return Codec.load(SimpleNamespace(id="test", folder=folder, vocab_size=vocab_size, **flags))


def mistral_file(name):
    path = Path(sys.prefix, "mistral-common/mistral_common/data", name)
    if not path.exists():
        pytest.skip("`make test` installs Mistral's tokenizer files")
    return path


@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2", "google-t5/t5-small"])
def test_encoding_and_decoding(name):
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model"]))
    oracle = AutoTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=False)
    codec, rng = load(folder, len(oracle)), random.Random(0)
    truth = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in (TEXT, *PLAIN):
        assert codec.encode(text, add_special_tokens=True).ids == truth.encode(text).ids
    assert oracle.eos_token_id in codec.end_ids

    ordinary = [id for id in range(len(oracle)) if id not in oracle.added_tokens_decoder]
    ids = [*rng.choices(ordinary, k=3000), *rng.choices(ordinary[:256], k=500), ordinary[1000]]
    assert "".join(codec.token_texts(ids)) == oracle.decode(ids)


def test_a_chat_becomes_the_prompt_that_transformers_makes(smol):
    messages = [{"role": role, "content": TEXT} for role in ("user", "assistant", "user")]
    tokens = smol.client.post("/chat_tokenize", json={"messages": messages}).json()[
        "tokenize_response"
    ]
    expected = TokenizersBackend.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert [token["id"] for token in tokens] == expected.input_ids


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tokenizer.model.v1", None),
        ("mistral_instruct_tokenizer_240323.model.v3", {"tokenizer_class": "LlamaTokenizer"}),
    ],
)
def test_only_a_sentencepiece_model(tmp_path, name, settings):
    path = shutil.copy(mistral_file(name), tmp_path / "tokenizer.model")
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    oracle = SentencePieceProcessor(model_file=str(path))
    codec = load(tmp_path, oracle.vocab_size())
    for text in PLAIN:
        ids = oracle.encode(text, add_bos=True)
        assert codec.encode(text, add_special_tokens=True).ids == ids
        assert "".join(codec.token_texts(ids[1:])) == oracle.decode(ids)
    assert codec.end_ids == {oracle.eos_id()}
    for token_id in filter(oracle.is_control, range(20)):
        assert codec.encode(oracle.id_to_piece(token_id), False).ids == [token_id]


def test_only_tekken_and_then_its_conversion_with_the_wrong_regex(tmp_path):
    """Mistral's own tokenizer is tiktoken over this file, after 1,000 special tokens."""
    path = Path(shutil.copy(mistral_file("tekken_240718.json"), tmp_path / "tekken.json"))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    values = json.loads(path.read_bytes())
    size, regex = values["config"]["default_vocab_size"], values["config"]["pattern"]
    ranks = {base64.b64decode(t["token_bytes"]): t["rank"] for t in values["vocab"][: size - 1000]}
    oracle = Encoding("tekken", pat_str=regex, mergeable_ranks=ranks, special_tokens={})
    expected = [[1, *(1000 + rank for rank in oracle.encode(text))] for text in PLAIN]
    codec = load(tmp_path, size)
    assert [codec.encode(text, True).ids for text in PLAIN] == expected
    assert (codec.end_ids, codec.encode("[INST][TOOL_CALLS]", False).ids) == ({2}, [3, 9])

    converted = json.loads(codec._tokenizer.to_str())
    converted["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = TikTokenConverter().pattern
    (tmp_path / "tokenizer.json").write_text(json.dumps(converted))
    path.unlink()
    assert Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(PLAIN[1]).ids != expected[1]
    codec = load(tmp_path, size)
    assert [codec.encode(text, True).ids for text in PLAIN] == expected


@pytest.mark.parametrize("name", [SMOL, "google-t5/t5-small"])
def test_a_long_text_is_refused_or_cut_from_a_part_of_it(name):
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model"]))
    oracle, rng, read = AutoTokenizer.from_pretrained(folder), random.Random(0), []
    codec = load(folder, len(oracle))
    words = ["the", "12345", "naïve", "进入。", "\n\n", "   ", "x" * 40, "🙂", "don't"]

    def encode(part):
        read.append(len(part))
        return codec.encode(part)

    text = " ".join(rng.choices(words, k=40_000))
    whole = codec.encode(text).ids
    assert excess(text, 1000, encode) and sum(read) < len(text) / 10
    sparse = "a" + " " * 200_000  # many characters, and few tokens
    assert not excess(sparse, len(codec.encode(sparse)), encode)
    for end in (True, False):
        part = enough_of(text, 1000, encode, end=end)
        kept = slice(-1000, None) if end else slice(1000)
        assert len(part) < len(text) / 10 and codec.encode(part).ids[kept] == whole[kept]
