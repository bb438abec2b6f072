"""Tokenizers rebuilt from GGUF's metadata, against those that the metadata was taken from."""

import json

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.utils.chat_template_utils import render_jinja_template

from shardline_checkpoint.gguf.tokenizer import tokenizer_files
from shardline_checkpoint.options import Options
from tests.gguf_files import texts, train_sentencepiece

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
TEXTS = [*texts(), "cafe\u0301"]


def files_of(vocabulary, others=None):
    values = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    return tokenizer_files(Options(values | (others or {})))


def rebuilt(vocabulary, others=None):
    return Tokenizer.from_str(json.dumps(files_of(vocabulary, others)["tokenizer.json"]))


def from_sentencepiece(model, added=(), **more):
    """`added` has the text and the type of each further token."""
    ids = range(model.vocab_size())
    kinds = {UNKNOWN: model.is_unknown, CONTROL: model.is_control, BYTE: model.is_byte}
    types = [next((kind for kind, has in kinds.items() if has(i)), NORMAL) for i in ids]
    return {
        "model": "llama",
        "tokens": [*map(model.id_to_piece, ids), *(text for text, _ in added)],
        "scores": [*map(model.get_score, ids), *(-1000.0 for _ in added)],
        "token_type": [*types, *(kind for _, kind in added)],
        "bos_token_id": model.bos_id(),
        "eos_token_id": model.eos_id(),
        **more,
    }


@pytest.fixture(scope="module")
def llama():
    return SentencePieceProcessor(model_proto=train_sentencepiece(700))


def original_pipeline(name):
    """The normaliser and the pre-tokenizer, as transformers and tokenizers make them."""
    if name == "qwen2":
        backend = Qwen2Tokenizer().backend_tokenizer
        return backend.normalizer, backend.pre_tokenizer
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name != "llama-bpe")
    before = {
        "gpt-2": [],
        "smollm": [pre_tokenizers.Digits(individual_digits=True)],
        "llama-bpe": [pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")],
    }
    return normalizers.Sequence([]), pre_tokenizers.Sequence([*before[name], to_bytes])


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "qwen2"])
def test_bpe_gives_the_original_ids_and_text(name):
    # Trained without any cuts, so that a cut in the wrong place changes the tokens.
    original = Tokenizer(models.BPE(ignore_merges=name == "llama-bpe"))
    original.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    original.train_from_iterator(TEXTS, trainer)
    original.normalizer, original.pre_tokenizer = original_pipeline(name)
    original.add_special_tokens(["<|end|>"])
    original.add_tokens(["<think>"])
    found = rebuilt(
        {
            "model": "gpt2",
            "pre": name,
            "tokens": [*map(original.id_to_token, range(602)), "[PAD602]"],
            "token_type": [NORMAL] * 600 + [CONTROL, USER_DEFINED, UNUSED],
            "merges": list(map(" ".join, json.loads(original.to_str())["model"]["merges"])),
        }
    )
    assert found.get_vocab() == original.get_vocab()
    for text in texts():
        marked = f"{text}<|end|>{text}<think>"
        assert found.encode(marked).ids == (ids := original.encode(marked).ids)
        assert found.decode(ids) == f"{text}{text}<think>"
    assert found.encode(TEXTS[-1]).ids == original.encode(TEXTS[-1]).ids


@pytest.mark.parametrize("scored", [True, False])
def test_sentencepiece_gives_the_original_ids_and_text(llama, scored):
    vocabulary = from_sentencepiece(llama)
    if not scored:
        vocabulary["scores"] = [-1000.0] * llama.vocab_size()
    found = rebuilt(vocabulary)
    for text in TEXTS:
        assert found.encode(text).ids == (ids := llama.encode(text, add_bos=True))
        assert found.decode(ids) == text


def test_gemmas_kind_has_no_first_space_and_tokens_of_white_space():
    symbols = ["\n", "\n\n", "▁▁", "▁▁▁", "<end_of_turn>"]
    proto = train_sentencepiece(700, add_dummy_prefix=False, user_defined_symbols=symbols)
    model = SentencePieceProcessor(model_proto=proto)
    vocabulary = from_sentencepiece(model, add_space_prefix=False)
    for i in map(model.piece_to_id, symbols):  # as the converter leaves them
        vocabulary["tokens"][i] = vocabulary["tokens"][i].replace("▁", " ")
        vocabulary["token_type"][i] = USER_DEFINED
    found = rebuilt(vocabulary)
    for text in TEXTS:
        assert found.encode(text + symbols[-1]).ids == (
            ids := model.encode(text + symbols[-1], add_bos=True)
        )
        assert found.decode(ids) == text


@pytest.mark.parametrize(
    ("architecture", "token", "text"),
    [
        ("llama", "<|user|>", "<|user|>the object"),
        ("llama", "[INST]", "[INST] the object"),
        ("phi3", "<|user|>", "<|user|>\nthe object"),
    ],
)
def test_a_turn_begins_with_one_space_under_each_template(llama, architecture, token, text):
    found = rebuilt(
        from_sentencepiece(llama, [(token, CONTROL)]), {"general.architecture": architecture}
    )
    assert found.encode(text).ids == [1, llama.vocab_size(), *llama.encode("the object")]


@pytest.mark.parametrize("start", [True, False])
@pytest.mark.parametrize("end", [True, False])
def test_the_file_says_which_tokens_surround_a_text(llama, start, end):
    found = rebuilt(from_sentencepiece(llama, add_bos_token=start, add_eos_token=end))
    assert found.encode("the").ids == llama.encode("the", add_bos=start, add_eos=end)


@pytest.mark.parametrize(
    ("adds_start", "template", "expected"),
    [
        (True, "  {% if true %}hi{% endif %}", "<s>hi"),
        (True, "\nhi", "<s>\nhi"),
        (True, "{{ bos_token }}hi", "<s>hi"),
        (True, "<s>hi", "<s>hi"),
        (False, "hi", "hi"),
    ],
)
def test_a_chat_has_one_start_token_if_the_file_asks(llama, adds_start, template, expected):
    vocabulary = from_sentencepiece(llama, add_bos_token=adds_start)
    config = files_of(vocabulary, {"tokenizer.chat_template": template})["tokenizer_config.json"]
    assert render_jinja_template([[{"role": "user", "content": ""}]], **config)[0] == [expected]


def test_end_tokens_templates_and_sampling_are_where_a_checkpoint_has_them(llama):
    added = [("<|im_end|>", CONTROL), ("<|stop|>", CONTROL), ("<|end|>", NORMAL)]
    files = files_of(
        from_sentencepiece(
            llama, added, eot_token_id=701, bos_token_id=400, padding_token_id=2**32
        ),
        {
            "tokenizer.chat_template": "plain",
            "tokenizer.chat_templates": ["tool_use"],
            "tokenizer.chat_template.tool_use": "with tools",
            "general.sampling.temp": 0.6000000238418579,
            "general.sampling.top_k": 20,
        },
    )
    assert files["generation_config.json"] == {
        "eos_token_id": [2, 700, 701],
        "do_sample": True,
        "temperature": 0.6,
        "top_k": 20,
    }
    assert files["tokenizer_config.json"] == {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "chat_template": [
            {"name": "default", "template": "plain"},
            {"name": "tool_use", "template": "with tools"},
        ],
    }
