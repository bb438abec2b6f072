"""python -m shardline_bench.behaviour [start_up pause speculation precision]

What docs/performance.md says of the default model, apart from throughput. One JSON line each.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = " ".join(topics["with"].split()[:120])
COPY = f"Text:\n{PASSAGE}\n\nThe same text again:\n{PASSAGE[:60]}"
PROSE = "Once upon a time, in a small village by the sea,"


@dataclass(frozen=True)
class Server:
    url: str
    pids: list[int]

    def get(self, path: str) -> str:
        with urllib.request.urlopen(self.url + path) as reply:
            return str(reply.read().decode())

    def events(self, prompt: object, tokens: int, **fields: object) -> Iterator[dict[str, Any]]:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        data = json.dumps({**body, "stream": True, **fields}).encode()
        with urllib.request.urlopen(f"{self.url}/v1/completions", data) as reply:
            yield from (json.loads(line[6:]) for line in reply if line.startswith(b"data: {"))

    def arrivals(self, prompt: object, tokens: int, **fields: object) -> list[float]:
        return [time.perf_counter() for _ in self.events(prompt, tokens, **fields)]


@contextmanager
def serving(*flags: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "shardline_launcher", "serve", "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while "Connected" not in (text := Path(log.name).read_text()):
                if process.poll() is not None:
                    raise SystemExit(text)
                time.sleep(0.02)
            pids = [process.pid, *map(int, re.findall(r"process (\d+)", text))]
            yield Server(re.findall(r"Serving .* at (\S+)", text)[0], pids)
        finally:
            process.terminate()


def start_up() -> dict[str, float]:
    """Seconds from the command to a first token, and the memory of all processes just after."""
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        with serving() as server:
            seconds.append(server.arrivals(PROSE, 8)[0] - began)
            statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in server.pids)
            resident = 1024 * sum(map(int, re.findall(r"VmRSS:\s+(\d+)", statuses)))
            weights = sum(json.loads(server.get("/info"))["weight_bytes_per_shard"])
    return {"seconds": statistics.median(seconds), "gb_beside_weights": (resident - weights) / 1e9}


def pause() -> dict[str, float]:
    """The gaps in a stream before and while a prompt of 4,000 tokens is prefilled beside it."""
    with serving() as server, ThreadPoolExecutor() as pool:
        events = server.events(PROSE, 2000)
        before = [time.perf_counter() for _ in zip(range(100), events, strict=False)]
        long = pool.submit(server.arrivals, random.choices(range(300, 30_000), k=4000), 1)
        during = before[-1:]
        while not long.done():
            next(events)
            during.append(time.perf_counter())
        del events
    return {
        "usual_ms": 1e3 * statistics.median(b - a for a, b in pairwise(before)),
        "longest_ms": 1e3 * max(b - a for a, b in pairwise(during)),
    }


def speculation() -> dict[str, float]:
    """Decoding speed with --speculate 4 over that without: the median of 7 neighbouring pairs."""

    def seconds(server: Server, prompt: str, **fields: object) -> float:
        times = server.arrivals(prompt, 128, **fields)
        return times[-1] - times[0]

    with serving() as plain, serving("--speculate", "4") as guessing:
        return {
            task: statistics.median(
                seconds(plain, prompt, seed=seed, temperature=heat)
                / seconds(guessing, prompt, seed=seed, temperature=heat)
                for seed in range(7)
            )
            for task, prompt, heat in (("copying", COPY, 0), ("sampled_prose", PROSE, 1))
        }


def precision() -> dict[str, float]:
    """How far the default precision's logprobs of 1,000 tokens are from transformers' float32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(MODEL).encode(topics["types"])[:1000]
    with serving() as server:
        (event,) = server.events(ids, 0, echo=True, logprobs=0)
    served = torch.tensor(event["choices"][0]["logprobs"]["token_logprobs"][1:])
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    errors = (served - logprobs[range(len(ids) - 1), ids[1:]]).abs()
    return {"mean_error": float(errors.mean()), "largest_error": float(errors.max())}


def main() -> None:
    benchmarks = {each.__name__: each for each in (start_up, pause, speculation, precision)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(benchmarks))
    for name in parser.parse_args().names:
        if name not in benchmarks:
            parser.error(f"no such benchmark: {name}")
        figures = {key: round(value, 3) for key, value in benchmarks[name]().items()}
        print(json.dumps({"benchmark": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
