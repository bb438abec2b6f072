"""Answers questions from passages.txt: retrieve by embedding, rerank, then generate."""

import asyncio
from pathlib import Path

from shardline_router.inference.steps import Caller
from shardline_router.inference.tensors import Tensor, Tensors

PASSAGES = Path(__file__).with_name("passages.txt").read_text().splitlines()
CANDIDATES = 4  # retrieved for each question, of which the reranker picks one

index: list[Tensor] = []  # the passages' embeddings, made on first use


async def retrieve(inputs: Tensors, call: Caller) -> dict[str, object]:
    """The rows are a batch: the questions of all the requests that were waiting."""
    if not index:
        index.append((await call("embed", {"text": PASSAGES}))["embedding"])
    questions = (await call("embed", {"text": inputs["question"]}))["embedding"]
    nearest = (-questions @ index[0].T).argsort()[:, :CANDIDATES]
    return {"passages": [[PASSAGES[place] for place in row] for row in nearest]}


async def answer(inputs: Tensors, call: Caller) -> dict[str, object]:
    async def answer_one(question: str, passages: Tensor) -> tuple[str, str]:
        scores = (await call("rerank", {"query": question, "text": passages}))["score"]
        source = passages[scores.argmax()]
        prompt = f"{source}\n\nAnswer in one sentence, from the text above: {question}"
        reply = await call("chat", {"text_input": prompt}, chat=True, max_tokens=48)
        return reply["text_output"][0], source

    found = (await call("retrieve", inputs))["passages"]
    results = await asyncio.gather(*map(answer_one, inputs["question"], found))
    return {"answer": [text for text, _ in results], "source": [source for _, source in results]}
