"""Real tokenizers give the ids and the text that transformers gives."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import snapshot_download
from servers import SMOL
from transformers import AutoTokenizer

from shardline_router.chat.codec import Codec

TEXT = "The  cat sat,\n\tdidn't it ? Crème 🦊猫 12345 <|im_end|> </s> "


@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2", "google-t5/t5-small"])
def test_encoding_and_decoding(name):
    folder = Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model"]))
    oracle = AutoTokenizer.from_pretrained(folder, clean_up_tokenization_spaces=False)
    model = SimpleNamespace(
        folder=folder, vocab_size=len(oracle), trust_remote_code=False, tokenizer_config_path=None
    )
    codec, rng = Codec.load(model), random.Random(0)
    assert codec.encode(TEXT, add_special_tokens=True).ids == oracle(TEXT).input_ids

    ordinary = [id for id in range(len(oracle)) if id not in oracle.added_tokens_decoder]
    ids = [*rng.choices(ordinary, k=3000), *rng.choices(ordinary[:256], k=500), ordinary[1000]]
    assert "".join(codec.token_texts(ids)) == oracle.decode(ids)


def test_a_chat_becomes_the_prompt_that_transformers_makes(smol):
    messages = [{"role": role, "content": TEXT} for role in ("user", "assistant", "user")]
    tokens = smol.client.post("/chat_tokenize", json={"messages": messages}).json()[
        "tokenize_response"
    ]
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert [token["id"] for token in tokens] == expected.input_ids
