"""SmolLM2's real weights, quantised, against transformers with bitsandbytes."""

import pytest
from servers import SMOL, Server
from transformers import AutoTokenizer

from shardline_checkpoint.hub import download_weights, locate
from tests.checkpoints import (
    BITSANDBYTES,
    make_checkpoint,
    oracle_logits,
    quantized_oracle,
    with_dequantized_weights,
)
from tests.shards.models.harness import Group, assert_close

TEXT = (
    "The lighthouse keeper climbed 112 steps each night. When the lamp failed in 1907, he lit "
    "every candle that he owned, and three ships came safely home."
)


@pytest.fixture(scope="module")
def folder():
    checkpoint = locate(SMOL, None, None)
    download_weights(checkpoint)
    return checkpoint.folder


@pytest.fixture(scope="module")
def ids(folder):
    return AutoTokenizer.from_pretrained(folder).encode(TEXT)


def logprobs(folder, ids, ranks, **flags):
    """Of every token at every position, through a prefill in two chunks and three decodes."""
    steps = [(16,), (len(ids) - 19,), (1,), (1,), (1,)]
    return Group(folder, ranks, "cpu", **flags).logits([ids], steps)[0].log_softmax(-1)


def test_nf4_on_two_shards(folder, ids):
    model = quantized_oracle(folder, **BITSANDBYTES["bitsandbytes-nf4"])
    expected = oracle_logits(model, ids).log_softmax(-1)
    assert_close(logprobs(folder, ids, 2, quantize="bitsandbytes-nf4"), expected, within=0.02)


@pytest.mark.long
@pytest.mark.parametrize("mode", BITSANDBYTES)
def test_each_mode_on_one_two_and_three_shards(folder, ids, mode):
    model = quantized_oracle(folder, **BITSANDBYTES[mode])
    if mode == "bitsandbytes":  # its own int8 product also quantises the activations
        model = with_dequantized_weights(folder, model)
    expected = oracle_logits(model, ids).log_softmax(-1)
    for ranks in (1, 2, 3):
        assert_close(logprobs(folder, ids, ranks, quantize=mode), expected, within=0.02)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["bitsandbytes-nf4", "bitsandbytes"])
def test_a_saved_checkpoint_on_one_two_and_three_shards(folder, ids, tmp_path, mode):
    model = quantized_oracle(folder, **BITSANDBYTES[mode], bnb_4bit_use_double_quant=True)
    model.save_pretrained(tmp_path)
    expected = oracle_logits(with_dequantized_weights(folder, model), ids).log_softmax(-1)
    for ranks in (1, 2, 3):
        assert_close(logprobs(tmp_path, ids, ranks), expected, within=1e-3)


@pytest.mark.long
def test_a_server_shards_and_quantises_a_model_that_transformers_runs(tmp_path):
    make_checkpoint(tmp_path, "starcoder2")
    model = quantized_oracle(tmp_path, **BITSANDBYTES["bitsandbytes-nf4"])
    model = with_dequantized_weights(tmp_path, model)
    flags = ["--quantize", "bitsandbytes-nf4", "--num-shard", 2, "--dtype", "float32"]
    parameters = {"max_new_tokens": 8, "details": True, "decoder_input_details": True}
    with Server("--model-id", tmp_path, *flags) as server:
        info = server.client.get("/info").json()
        reply = server.client.post("/generate", json={"inputs": TEXT, "parameters": parameters})
    assert info["model_impl"] == "transformers"
    details = reply.json()["details"]
    tokens = details["prefill"] + details["tokens"]
    expected = oracle_logits(model, [token["id"] for token in tokens]).log_softmax(-1)
    for token, row in zip(tokens[1:], expected, strict=False):
        assert token["logprob"] == pytest.approx(row[token["id"]].item(), abs=1e-3)
    chosen = expected[len(details["prefill"]) - 1 : -1].argmax(-1)
    assert [token["id"] for token in details["tokens"]] == chosen.tolist()
