"""python -m shardline_bench.behaviour [start_up pause speculation draft_model precision reading]

What the manual says of the SmolLM models, apart from throughput. One JSON line each.
"""

import json
import random
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from urllib.request import urlopen

from shardline_bench.named import chosen, report
from shardline_bench.router.target import Target, server
from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.hub import download_weights, locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = " ".join(topics["with"].split()[:120])
COPY = f"Text:\n{PASSAGE}\n\nThe same text again:\n{PASSAGE[:60]}"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTIONS = (
    "Explain how a refrigerator works.",
    "Write a Python function that merges two sorted lists.",
    "Give me a recipe for pancakes.",
    "Write an email to a colleague to move a meeting.",
    "A train goes 120 km in 90 minutes. What is its speed? Think step by step.",
    "Tell me a story about a lighthouse keeper.",
    "What were the causes of the French Revolution?",
    "Compare cats and dogs as pets.",
)
PROSE = "Once upon a time, in a small village by the sea,"


def events(target: Target, prompt: object, tokens: int, **fields: object) -> Iterator[Any]:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    data = json.dumps({**body, "stream": True, **fields}).encode()
    with urlopen(f"http://127.0.0.1:{target.port}/v1/completions", data) as reply:
        yield from (json.loads(line[6:]) for line in reply if line.startswith(b"data: {"))


def arrivals(target: Target, prompt: object, tokens: int, **fields: object) -> list[float]:
    return [time.perf_counter() for _ in events(target, prompt, tokens, **fields)]


def start_up() -> dict[str, float]:
    """Seconds from the command to a first token, and the memory of all processes just after."""
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        with server() as target:
            seconds.append(arrivals(target, PROSE, 8)[0] - began)
            statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in target.pids)
            resident = 1024 * sum(map(int, re.findall(r"VmRSS:\s+(\d+)", statuses)))
            with urlopen(f"http://127.0.0.1:{target.port}/info") as info:
                weights = sum(json.load(info)["weight_bytes_per_shard"])
    return {"seconds": statistics.median(seconds), "gb_beside_weights": (resident - weights) / 1e9}


def pause() -> dict[str, float]:
    """The gaps in a stream before and while a prompt of 4,000 tokens is prefilled beside it."""
    with server() as target, ThreadPoolExecutor() as pool:
        stream = events(target, PROSE, 2000)
        before = [time.perf_counter() for _ in zip(range(100), stream, strict=False)]
        long = pool.submit(arrivals, target, random.choices(range(300, 30_000), k=4000), 1)
        during = before[-1:]
        while not long.done():
            next(stream)
            during.append(time.perf_counter())
        del stream
    return {
        "usual_ms": 1e3 * statistics.median(b - a for a, b in pairwise(before)),
        "longest_ms": 1e3 * max(b - a for a, b in pairwise(during)),
    }


def speculation() -> dict[str, float]:
    """Decoding speed with --speculate 4 over that without: the median of 7 neighbouring pairs."""

    def seconds(target: Target, prompt: str, **fields: object) -> float:
        times = arrivals(target, prompt, 128, **fields)
        return times[-1] - times[0]

    with server() as plain, server("--speculate", "4") as guessing:
        return {
            task: statistics.median(
                seconds(plain, prompt, seed=seed, temperature=heat)
                / seconds(guessing, prompt, seed=seed, temperature=heat)
                for seed in range(7)
            )
            for task, prompt, heat in (("copying", COPY, 0), ("sampled_prose", PROSE, 1))
        }


def draft_model() -> dict[str, float]:
    """The large model's speed on chats with the small one as its draft, over that without."""

    def ask(target: Target, question: str, heat: float) -> tuple[float, object]:
        body = {"messages": [{"role": "user", "content": question}], "max_tokens": 96, "seed": 0}
        data = json.dumps({**body, "temperature": heat, "cache_salt": str(random.random())})
        began = time.perf_counter()
        with urlopen(f"http://127.0.0.1:{target.port}/v1/chat/completions", data.encode()) as reply:
            return time.perf_counter() - began, json.load(reply)["choices"]

    def ratio(questions: Sequence[str], heat: float = 0) -> float:
        with ThreadPoolExecutor(len(questions)) as pool:
            (before, expected), (after, found) = (
                zip(*pool.map(partial(ask, target, heat=heat), questions), strict=True)
                for target in (plain, guessing)
            )
        if found != expected:
            raise SystemExit("the draft model changed an answer")
        return float(max(before) / max(after))

    flags = "--model-id", LARGE_MODEL
    with server(*flags) as plain, server(*flags, "--draft-model-id", MODEL) as guessing:
        greedy = [ratio([each]) for each in QUESTIONS]
        return {
            "greedy": statistics.median(greedy),
            "least": min(greedy),
            "most": max(greedy),
            "sampled": statistics.median(ratio([each], 0.7) for each in QUESTIONS[:3]),
            "four_clients": statistics.median(ratio(QUESTIONS[n::2]) for n in (0, 1, 0)),
            "eight_clients": statistics.median(ratio(QUESTIONS) for _ in range(5)),
        }


def precision() -> dict[str, float]:
    """How far the default precision's logprobs of 1,000 tokens are from transformers' float32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL).encode(topics["types"])[:1000]
    with server() as target:
        (event,) = events(target, ids, 0, echo=True, logprobs=0)
    served = torch.tensor(event["choices"][0]["logprobs"]["token_logprobs"][1:])

    @torch.no_grad()
    def by_transformers(dtype: torch.dtype) -> torch.Tensor:
        logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)(
            torch.tensor([ids])
        ).logits
        return torch.log_softmax(logits[0].float(), -1)[range(len(ids) - 1), ids[1:]]

    exact = by_transformers(torch.float32)
    errors, theirs = (served - exact).abs(), (by_transformers(torch.bfloat16) - exact).abs()
    return {
        "mean_error": float(errors.mean()),
        "largest_error": float(errors.max()),
        "transformers_bfloat16_mean_error": float(theirs.mean()),
        "transformers_bfloat16_largest_error": float(theirs.max()),
    }


def reading() -> dict[str, float]:
    """How fast one stream reads the weights, over a plain read just before each step."""
    import torch

    from shardline_bench.direct import DirectShard
    from shardline_bench.limits import Machine

    @torch.inference_mode()
    def share(model_id: str) -> float:
        download_weights(checkpoint := locate(model_id, None, None))
        direct, shares = DirectShard(ModelConfig(folder=checkpoint.folder), 1, 128, 64), []
        direct.run(direct.prompts())
        for step in direct.decodes(1, 64):
            time.sleep(0.003)  # until the idle threads of the other have stopped spinning
            plain = machine.read_speed()
            time.sleep(0.003)
            shares.append(direct.ready.weight_bytes / direct.run([step]) / plain)
        return statistics.median(shares)

    machine = Machine()
    return {"smollm2_1.7b": share(LARGE_MODEL), "smollm3_3b": share("HuggingFaceTB/SmolLM3-3B")}


def main() -> None:
    every = start_up, pause, speculation, draft_model, precision, reading
    benchmarks = {each.__name__: each for each in every}
    for name in chosen(__doc__, benchmarks):
        report(name, **benchmarks[name]())


if __name__ == "__main__":
    main()
