"""Tokenizer files that disagree or are missing, and end tokens from every place."""

import json
from dataclasses import replace

import pytest

from shardline_router.chat.codec import Codec
from shardline_router.text.tokenizer import load_tokenizer
from tests.router.tokenizers_for_tests import EOS, byte_level, write_model

TEXT = "The cat <s> sat,\n\n1. café"


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize("label", ["GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer", "Unheard"])
def test_tokenizer_json_wins_over_its_config(tmp_path, label):
    model = write_model(tmp_path, truth := byte_level())
    stale = {"1": {"content": "<s>", "special": True, "lstrip": True, "rstrip": True}}
    edit(tmp_path / "config.json", model_type="llama")
    edit(
        tmp_path / "tokenizer_config.json",
        tokenizer_class=label,
        added_tokens_decoder=stale,
        add_prefix_space=True,
        add_bos_token=True,
        pad_token="cat",
    )
    assert Codec.load(model).encode(TEXT, True).ids == truth.encode(TEXT).ids


def test_a_token_that_only_the_config_lists_is_added_if_its_id_is_free(tmp_path, caplog):
    model = write_model(tmp_path, truth := byte_level())
    free = truth.get_vocab_size()
    listed = {free: {"content": "<end>", "special": True}, 40: {"content": "<taken>"}}
    edit(tmp_path / "tokenizer_config.json", added_tokens_decoder=listed, eos_token="<end>")
    codec = Codec.load(model)
    assert (codec.encode("<end>", False).ids, codec.end_ids) == ([free], {free})
    assert codec.encode("<taken>", False).ids == truth.encode("<taken>").ids
    assert "'<taken>' is plain text" in caplog.text


@pytest.mark.parametrize(
    ("generation", "config", "named", "expected"),
    [
        (0, {"eos_token_id": 0}, True, {0, EOS}),  # a chat fine-tune of a base model
        ([0, 50], {"eos_token_id": 3}, True, {0, 50, 3, EOS}),
        (None, {"text_config": {"eos_token_id": [0, 3]}}, True, {0, 3, EOS}),
        (0, {"eos_token_id": 50}, False, {0}),  # an ordinary token, left from another vocabulary
        (None, {"eos_token_id": [5, 6]}, True, {5, 6, EOS}),
        ([0, 10**6], {}, False, {0}),
    ],
)
def test_end_tokens(tmp_path, generation, config, named, expected):
    model = write_model(tmp_path, byte_level())
    edit(tmp_path / "generation_config.json", eos_token_id=generation)
    edit(tmp_path / "config.json", **config)
    if not named:
        edit(tmp_path / "tokenizer_config.json", eos_token=None)
    assert Codec.load(model).end_ids == expected


def test_a_template_gets_the_special_tokens_that_only_config_json_gives(tmp_path):
    model = write_model(tmp_path, byte_level(), "{{ bos_token }}{{ eos_token }}")
    edit(tmp_path / "tokenizer_config.json", bos_token=None, eos_token=None)
    edit(tmp_path / "config.json", bos_token_id=1, eos_token_id=2)
    chat = [{"role": "user", "content": ""}]
    assert load_tokenizer(model).apply_chat_template(chat, tokenize=False) == "<s></s>"


def test_a_tokenizer_that_is_missing_or_another_models_is_refused(tmp_path):
    model = write_model(tmp_path, byte_level())
    with pytest.raises(ValueError, match="and the model only 100"):
        load_tokenizer(replace(model, vocab_size=100))
    (tmp_path / "tokenizer.json").unlink()
    edit(tmp_path / "config.json", model_type="llama")
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    with pytest.raises(ValueError, match="no vocabulary"):
        load_tokenizer(model)
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")  # tiktoken's form, as Meta's
    with pytest.raises(ValueError, match="not a SentencePiece model"):
        load_tokenizer(model)
