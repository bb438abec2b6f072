"""Two models that the CPU peers lack, beside transformers' own `generate`, in turns.

python -m shardline_bench.against_transformers [t5] [image]
"""

import argparse
import asyncio
import io
from base64 import b64encode
from collections.abc import Sequence
from statistics import median
from time import perf_counter
from typing import Any

import aiohttp
import numpy as np
import torch
import transformers
from PIL import Image

from shardline_bench.named import report
from shardline_bench.router.target import Target, server
from shardline_bench.rows import sentences

T5, VISION = "google/flan-t5-small", "HuggingFaceTB/SmolVLM-256M-Instruct"
CLIENTS, REPLY_TOKENS = 8, 64
QUESTION = "What is this?"


async def seconds_to_answer(target: Target, path: str, bodies: Sequence[object]) -> float:
    """With a client for each body."""

    async def post(body: object) -> None:
        async with session.post(path, json=body, raise_for_status=True) as reply:
            await reply.read()

    async with aiohttp.ClientSession(f"http://127.0.0.1:{target.port}") as session:
        began = perf_counter()
        await asyncio.gather(*map(post, bodies))
        return perf_counter() - began


def t5(runs: int, dtype: str) -> None:
    """transformers takes the clients' prompts one by one, and then all in one padded batch."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(T5)
    model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype=dtype)

    def generate(prompts: list[str]) -> float:
        began = perf_counter()
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        model.generate(**inputs, min_new_tokens=REPLY_TOKENS, max_new_tokens=REPLY_TOKENS)
        return perf_counter() - began

    rounds = []
    with server("--model-id", T5, "--dtype", dtype) as target:
        for seed in range(1 + runs):
            prompts = [f"Translate to German: {text}" for text in sentences(CLIENTS, seed)]
            options = {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "temperature": 0}
            bodies = [{"prompt": prompt, **options} for prompt in prompts]
            ours = asyncio.run(seconds_to_answer(target, "/v1/completions", bodies))
            rounds.append((ours, sum(generate([each]) for each in prompts), generate(prompts)))
    del rounds[0]  # it warms both up
    for column, name in enumerate(("shardline", "one by one", "one batch")):
        speed = CLIENTS * REPLY_TOKENS / median(each[column] for each in rounds)
        report(name, tokens_per_s=speed, ratio=median(each[column] / each[0] for each in rounds))


def image(runs: int, dtype: str) -> None:
    """From a photograph's file to the first token. Each picture is new, and is then asked again."""
    processor: Any = transformers.AutoProcessor.from_pretrained(VISION)
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(VISION, dtype=dtype)
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    chat = [{"role": "user", "content": parts}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)

    def generate(file: bytes) -> float:
        began = perf_counter()
        inputs = processor(text=prompt, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
        model.generate(**inputs.to(model.dtype), max_new_tokens=1)
        return perf_counter() - began

    def ask(target: Target, file: bytes, question: str) -> float:
        url = {"url": f"data:image/jpeg;base64,{b64encode(file).decode()}"}
        content = [{"type": "image_url", "image_url": url}, {"type": "text", "text": question}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return asyncio.run(seconds_to_answer(target, "/v1/chat/completions", [body]))

    with server("--model-id", VISION, "--dtype", dtype) as target:
        rounds = [
            (ask(target, file, QUESTION), ask(target, file, "And its colour?"), generate(file))
            for file in map(_photograph, range(runs))
        ]
    for column, name in enumerate(("shardline", "second question", "transformers")):
        seconds = median(each[column] for each in rounds)
        report(name, seconds=seconds, ratio=median(each[2] / each[column] for each in rounds))


def _photograph(seed: int) -> bytes:
    pixels = np.random.default_rng(seed).integers(256, size=(30, 40, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((1024, 768)).save(file, "JPEG")
    return file.getvalue()


def main() -> None:
    benchmarks = {each.__name__: each for each in (t5, image)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(benchmarks)}; by default both")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--dtype", default="float32", help="of both sides")
    options = parser.parse_args()
    if unknown := set(options.names) - benchmarks.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    with torch.inference_mode():
        for name in options.names or benchmarks:
            benchmarks[name](options.runs, options.dtype)


if __name__ == "__main__":
    main()
