"""What comes before and after all-MiniLM-L6-v2's graph."""

import asyncio

import numpy as np
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")
tokenizer.enable_truncation(256)
# Only requests of one length share a batch, so lengths are rounded up.
tokenizer.enable_padding(pad_to_multiple_of=16)

SHORT = 2000  # characters. Up to here, a change of thread would take longer than the work


async def tokenize(inputs, call):
    texts = inputs["text"].tolist()
    if sum(map(len, texts)) + len(texts) <= SHORT:
        rows = tokenizer.encode_batch_fast(texts)
    else:
        rows = await asyncio.to_thread(tokenizer.encode_batch_fast, texts)
    return {
        "input_ids": np.array([row.ids for row in rows]),
        "attention_mask": np.array([row.attention_mask for row in rows]),
        "token_type_ids": np.array([row.type_ids for row in rows]),
    }


async def pool(inputs, call):
    """The direction of the sum of the real tokens' states."""
    mask = inputs["attention_mask"].astype(np.float32)
    sums = (mask[:, None] @ inputs["last_hidden_state"])[:, 0]
    return {"embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}
