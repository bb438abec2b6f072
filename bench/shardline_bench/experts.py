"""One stream through a mixture of experts, beside a dense model with the same active weights.

Both have random weights, in layers of Qwen3-30B-A3B's shapes. The servers take turns. Flags that
are not listed here go to both.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from shardline_bench.named import report
from shardline_bench.random_llama import write_random_llama, write_tokenizer
from shardline_bench.router.target import Target, server

CHOSEN, EXPERT_WIDTH, VOCAB_SIZE, TOKENS = 8, 768, 2048, 128
SHAPE = {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": VOCAB_SIZE,  # small, so that the head hides no difference
    "max_position_embeddings": 1024,
    "intermediate_size": CHOSEN * EXPERT_WIDTH,
}


async def tokens_per_second(target: Target) -> float:
    began = perf_counter()
    if (status := await target.complete([5], TOKENS)) != 200:
        raise SystemExit(f"a request got {status}")
    return TOKENS / (perf_counter() - began)


async def compare(dense: Target, mixture: Target, runs: int) -> None:
    pairs = [
        (await tokens_per_second(dense), await tokens_per_second(mixture)) for _ in range(runs)
    ]
    dense_speed, speed = map(median, zip(*pairs, strict=True))
    shares = [own / other for other, own in pairs]
    report("dense", tokens_per_s=dense_speed)
    report("mixture", tokens_per_s=speed, share=median(shares), least=min(shares), most=max(shares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--experts", type=int, default=64)
    parser.add_argument("--runs", type=int, default=7)
    options, flags = parser.parse_known_args()
    shape = SHAPE | {"num_hidden_layers": options.layers}
    experts = {
        "num_experts": options.experts,
        "num_experts_per_tok": CHOSEN,
        "moe_intermediate_size": EXPERT_WIDTH,
    }
    with tempfile.TemporaryDirectory() as scratch:
        folders = []
        for family, own in (("qwen3", shape), ("qwen3_moe", shape | experts)):
            folders.append(write_random_llama(Path(scratch, family), own, family=family))
            write_tokenizer(folders[-1], VOCAB_SIZE)
        dense, mixture = (server("--model-id", folder, *flags) for folder in folders)
        with dense as first, mixture as second:
            asyncio.run(compare(first, second, options.runs))


if __name__ == "__main__":
    main()
