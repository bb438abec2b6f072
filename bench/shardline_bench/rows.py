"""Embedding throughput against sentence-transformers, and the cost of a pipeline.

python -m shardline_bench.rows [throughput] [pipeline] [overload] [onnx]
"""

import argparse
import asyncio
import json
import random
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import fmean, median, quantiles
from time import perf_counter

import uvloop

from shardline_bench.router.target import Target, server

CONFIG = """
max-concurrent-requests = 1000
[models.embed]
model-id = "{model}"
dtype = "float32"
[pipelines.wrapped]
steps = [{{ model = "embed" }}]
"""
ONNX_EXAMPLE = Path("examples/onnx/shardline.toml")
WORDS = """
the a of and to in river city music engine garden winter market doctor letter window quickly
bright ancient carries builds follows measures between without photosynthesis
"""
PARTS = ("queue", "compute_input", "compute_infer", "compute_output", "overhead")

Post = Callable[[bytes], Awaitable[float]]  # returns the seconds that the request took


def sentences(count: int, seed: int) -> list[str]:
    """Of 4 to 40 words."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS.split(), k=rng.randint(4, 40))) for _ in range(count)]


def request(path: str, body: object) -> bytes:
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data


def infer(model: str, text: str) -> bytes:
    tensor = {"name": "text", "datatype": "BYTES", "shape": [1], "data": [text]}
    body = {"inputs": [tensor], "parameters": {"binary_data_output": True}}
    return request(f"/v2/models/{model}/infer", body)


@asynccontextmanager
async def connection(target: Target) -> AsyncIterator[Post]:
    """A client light enough to share two cores with the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", target.port)

    async def post(message: bytes) -> float:
        began = perf_counter()
        writer.write(message)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.partition(b"\ncontent-length:")[2].split()[0]))
        if head[9:12] != b"200":
            raise SystemExit(f"a request failed: {body.decode()}")
        return perf_counter() - began

    try:
        yield post
    finally:
        writer.close()


async def closed_loop(target: Target, clients: int, messages: Iterator[bytes]) -> list[float]:
    async def client() -> list[float]:
        async with connection(target) as post:
            return [await post(message) for message in messages]

    each = await asyncio.gather(*(client() for _ in range(clients)))
    return [seconds for latencies in each for seconds in latencies]


async def throughput(target: Target, options: argparse.Namespace) -> None:
    from sentence_transformers import SentenceTransformer

    offline, ratios = SentenceTransformer(options.model), []
    before = await target.read()
    for turn in range(options.rounds + 1):  # the first warms both up
        texts = sentences(options.rows if turn else 128, turn)
        bodies = ({"input": text, "encoding_format": "base64"} for text in texts)
        messages = [request("/v1/embeddings", body) for body in bodies]
        began = perf_counter()
        offline.encode(texts)
        middle = perf_counter()
        await closed_loop(target, 64, iter(messages))
        theirs, ours = len(texts) / (middle - began), len(texts) / (perf_counter() - middle)
        if turn:
            ratios.append(ours / theirs)
            print(f"rows/s: encode {theirs:.0f}, 64 clients of one row {ours:.0f}")
    real, padding = await target.metric(
        "shardline_row_tokens_total", "shardline_padding_tokens_total"
    )
    rows, batches = await target.metric("shardline_batch_rows_sum", "shardline_batch_rows_count")
    cpu = 1000 * (await target.read() - before).cpu_seconds / rows
    print(f"{rows / batches:.0f} rows a batch; the router takes {cpu:.2f} ms of CPU a request")
    print(f"median ratio {median(ratios):.2f}; padding is {padding / (real + padding):.0%}")


async def pipeline(target: Target, options: argparse.Namespace) -> None:
    messages = {name: infer(name, "A short sentence.") for name in ("embed", "wrapped")}
    await _compare(target, messages, options.calls)


async def onnx(target: Target, options: argparse.Namespace) -> None:
    """The example's three steps, against its graph alone on as many tokens."""
    for words in (10, 120):
        length = -(-(words + 2) // 16) * 16
        inputs = [
            {"name": name, "datatype": "INT64", "shape": [1, length], "data": [1] * length}
            for name in ("input_ids", "attention_mask", "token_type_ids")
        ]
        body = {"inputs": inputs, "parameters": {"binary_data_output": True}}
        messages = {
            "direct": request("/v2/models/minilm/infer", body),
            "pipeline": infer("embed", "word " * words),
        }
        print(f"{length} tokens")
        await _compare(target, messages, options.calls)


async def _compare(target: Target, messages: dict[str, bytes], calls: int) -> None:
    """A direct call and then a pipeline's, which are sent in a random order."""
    latencies: dict[str, list[float]] = {name: [] for name in messages}
    rng = random.Random(0)
    async with connection(target) as post:
        for _ in range(50 + calls):
            for name in rng.sample(list(messages), 2):
                latencies[name].append(1000 * await post(messages[name]))
    direct, wrapped = (quantiles(each[50:], n=100) for each in latencies.values())
    for percentile in (50, 99):
        before, after = direct[percentile - 1], wrapped[percentile - 1]
        added = f"{after - before:+.3f} ms, {after / before - 1:+.1%}"
        print(f"p{percentile}: direct {before:.3f} ms, pipeline {after:.3f} ms ({added})")


async def overload(target: Target, options: argparse.Namespace) -> None:
    async def totals(model: str) -> dict[str, float]:
        reply = (await target.get(f"/v2/models/{model}/stats")).partition(b"\r\n\r\n")[2]
        parts = json.loads(reply)["model_stats"][0]["inference_stats"]
        return {name: part["ns"] / 1e6 for name, part in parts.items()}

    before = {model: await totals(model) for model in ("embed", "wrapped")}
    messages = [infer("wrapped", text) for text in sentences(2000, 0)]
    latencies = await closed_loop(target, 500, iter(messages))
    print(f"500 clients measured {1000 * fmean(latencies):.1f} ms a request")
    for model, earlier in before.items():
        now = await totals(model)
        means = {name: (now[name] - earlier[name]) / len(latencies) for name in now}
        parts = " + ".join(f"{name} {means[name]:.2f}" for name in PARTS)
        print(f"{model}: {means['success']:.1f} ms = {parts}")


async def main() -> None:
    benchmarks = {each.__name__: each for each in (throughput, pipeline, overload, onnx)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(benchmarks)}; by default all")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=1000, help="in each round of `throughput`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--calls", type=int, default=2500, help="of each kind, in `pipeline` and `onnx`"
    )
    options = parser.parse_args()
    if unknown := set(options.names) - benchmarks.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "rows.toml")).write_text(CONFIG.format(model=options.model))
        for name in options.names or benchmarks:
            with server("--config", ONNX_EXAMPLE if name == "onnx" else config) as target:
                await benchmarks[name](target, options)


if __name__ == "__main__":
    uvloop.run(main())
