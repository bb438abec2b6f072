"""Tiny random encoders, written by sentence-transformers, which is also their oracle."""

import string

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, BertTokenizer

from tests.checkpoints import randomize

WIDTH = 32
LONGEST = 48  # tokens
_LETTERS = string.ascii_letters + string.digits
_TOKENS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *_LETTERS, *(f"##{c}" for c in _LETTERS)]


def write_body(folder, kind=AutoModel, family="bert", **options):
    config = AutoConfig.for_model(
        family,
        vocab_size=len(_TOKENS),
        hidden_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=64,
        pad_token_id=1,
        **options,
    )
    randomize(kind.from_config(config)).save_pretrained(folder)
    vocab = {token: id for id, token in enumerate(_TOKENS)}
    BertTokenizer(vocab, do_lower_case=False, model_max_length=LONGEST).save_pretrained(folder)
    return folder


def make_embedder(folder, pooling="mean", head=False, family="bert", body=None, **settings):
    torch.manual_seed(0)
    body = write_body(folder / "body", family=family, **body or {})
    pool = Pooling(WIDTH, pooling)
    tail = [Dense(pool.get_embedding_dimension(), 10), Normalize()] if head else []
    model = SentenceTransformer(modules=[Transformer(str(body)), pool, *tail], **settings)
    model.save(str(folder), create_model_card=False)
    return folder


def make_reranker(folder, num_labels=1, **options):
    return write_body(folder, AutoModelForSequenceClassification, num_labels=num_labels, **options)
