"""The launcher's reading of a checkpoint, the router's rows and the shard, without processes."""

import json
import random
from itertools import product

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

from shardline_checkpoint.encoders import read_layout
from shardline_checkpoint.errors import SetupError
from shardline_launcher.config.hardware import place
from shardline_launcher.config.settings import settle
from shardline_proto import shard_pb2 as pb
from shardline_router.errors import ContextTooLong
from shardline_router.text.rows import RowTokenizer
from shardline_shards.encoders.passes import plan_passes
from shardline_shards.worker.encoder_shard import EncoderShard
from tests.encoder_checkpoints import LONGEST, make_embedder, make_reranker
from tests.launcher.test_flags import parse

TEXTS = ["a", "", "Hello World", " spaced  out ", "long " * 40, "é ☃ 7", "b c d e f g h i j k"] * 3


def settled(folder, line=""):
    flags = parse(f"--model-id {folder} --device cpu {line}")
    (model,) = settle(flags, place(flags.shards, {})).models.values()
    return model


def compute(folder, *columns):
    model = settled(folder)
    shard = EncoderShard(model.shard(0, "", ""), read_layout(folder))
    shard.start(pb.Start(max_sequence_tokens=model.router.max_input_tokens))
    rows = RowTokenizer(model.router).rows(columns, truncate=True)
    ids, types = (b"".join(side) for side in zip(*rows, strict=True))
    message = pb.Rows(lengths=[len(row[0]) for row in rows], token_ids=ids, type_ids=types)
    return np.frombuffer(shard.run(message).values, "<f4").reshape(len(rows), -1)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]},
        {"head": True, "family": "xlm-roberta"},
        {"family": "distilbert", "prompts": {"q": "query "}, "default_prompt_name": "q"},
        {"family": "qwen3", "pooling": "lasttoken", "body": {"num_key_value_heads": 2}},
    ],
    ids=["poolings", "head", "prompt", "decoder"],
)
def test_embeddings_match_sentence_transformers(tmp_path, options):
    folder = make_embedder(tmp_path, **options)
    oracle = SentenceTransformer(str(folder))
    alone = np.stack([oracle.encode(text) for text in TEXTS])
    np.testing.assert_allclose(compute(folder, TEXTS), alone, rtol=0, atol=1e-4)


def test_the_older_layout_with_its_own_length_and_case(tmp_path):
    folder = make_embedder(tmp_path)
    older = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps(older | {"pooling_mode_max_tokens": True})
    )
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length":9,"do_lower_case":true}')
    expected = SentenceTransformer(str(folder)).encode(TEXTS)
    np.testing.assert_allclose(compute(folder, TEXTS), expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return make_reranker(tmp_path_factory.mktemp("reranker"))


def test_scores_match_a_cross_encoder(reranker):
    pairs = list(product(TEXTS[:7], repeat=2))
    logits = compute(reranker, *zip(*pairs, strict=True))[:, 0]
    assert read_layout(reranker).sigmoid
    expected = CrossEncoder(str(reranker)).predict(pairs)
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("side", ["right", "left"])
def test_pairs_are_cut_as_transformers_cuts_them(reranker, side):
    edit(reranker / "tokenizer_config.json", truncation_side=side)
    try:
        ours = RowTokenizer(settled(reranker, "--max-input-tokens 12").router)
        theirs = AutoTokenizer.from_pretrained(reranker)
    finally:
        edit(reranker / "tokenizer_config.json", truncation_side="right")
    texts = [" ".join("abcdefghijklmnop"[:count]) for count in range(1, 16)]
    queries, documents = map(list, zip(*product(texts, repeat=2), strict=True))
    expected = theirs(queries, documents, truncation=True, max_length=12)
    rows = ours.rows([queries, documents], truncate=True)
    assert [list(row.token_ids) for row in rows] == expected["input_ids"]
    assert [list(row.type_ids) for row in rows] == expected["token_type_ids"]
    with pytest.raises(ContextTooLong, match=r"row 1 must have at most 12 tokens .* Given: 13"):
        ours.rows([["a", "a"], [texts[7], texts[8]]], truncate=False)


def test_passes_cover_every_row_with_little_padding():
    rng = random.Random(0)
    lengths = np.array([rng.choice([rng.randint(3, 30), rng.randint(3, 256)]) for _ in range(400)])
    passes = plan_passes(lengths, 32, 1024)
    assert sorted(np.concatenate(passes)) == list(range(400))
    padded = [len(rows) * lengths[rows].max() for rows in passes]
    assert max(padded) <= 1024
    assert sum(padded) < 1.05 * lengths.sum()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-shard 2", "runs on one shard. Use --num-replicas"),
        ("--quantize bitsandbytes", "--quantize is not supported"),
        ("--max-input-tokens 65", "above the model's 64 tokens"),
        ("--max-batch-prefill-tokens 40", "must hold the longest row"),
    ],
)
def test_flags_that_an_encoder_cannot_honour_are_refused(reranker, line, message):
    with pytest.raises(SetupError, match=message):
        settled(reranker, line)


def test_the_default_budget_allows_64_tokens_a_row(reranker):
    config = settled(reranker, "--max-batch-size 400").router
    assert (config.limits.max_batch_prefill_tokens, config.max_input_tokens) == (25600, LONGEST)


def test_what_would_give_other_results_is_refused(tmp_path):
    with pytest.raises(SetupError, match="a regression with 3 outputs"):
        settled(make_reranker(tmp_path / "three", num_labels=3, problem_type="regression"))
    folder = make_embedder(tmp_path / "odd", head=True)
    modules = (folder / "modules.json").read_text()
    (folder / "modules.json").write_text(modules.replace(".Normalize", ".LSTM"))
    with pytest.raises(SetupError, match="it has a LSTM module"):
        settled(folder)
