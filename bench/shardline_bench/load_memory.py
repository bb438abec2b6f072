"""Each rank's peak memory while it loads a random checkpoint of Llama-3.2-3B's shapes.

Counts what Linux cannot reclaim (RssAnon and RssShmem), sampled every millisecond.
The checkpoint takes 6.4 GB in the temporary folder until the run ends.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import get_args

import torch

from shardline_checkpoint.config import ModelConfig, Quantize
from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.collectives.base import Alone
from shardline_shards.models.load import load_model

SHAPE = {
    "vocab_size": 128_256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def load(config: ModelConfig, rank: int, ranks: int, parent: Connection) -> None:
    torch.set_num_threads(1)
    place = Alone()  # loading makes no collective call: it only asks which share to take
    place.rank, place.size = rank, ranks
    backend = CpuBackend(torch.bfloat16, threads=1)
    parent.send(resident("self"))
    model = load_model(config, backend, place)
    parent.send(model.weight_bytes)
    parent.recv()


def watch(config: ModelConfig, rank: int, ranks: int) -> str:
    context = multiprocessing.get_context("spawn")
    child, parent = context.Pipe()
    process = context.Process(target=load, args=(config, rank, ranks, parent), daemon=True)
    process.start()
    parent.close()
    idle, started, peak = child.recv(), time.monotonic(), 0
    while not child.poll(0.001):
        peak = max(peak, resident(str(process.pid)))
    weights, seconds = child.recv(), time.monotonic() - started
    peak = max(peak, resident(str(process.pid)))
    child.send(None)
    process.join()
    return (
        f"rank {rank}: idle {idle / 1e6:.0f} MB, weights {weights / 1e6:.0f} MB, "
        f"peak {peak / 1e6:.0f} MB = idle + {(peak - idle) / weights:.2f} x weights, "
        f"loaded in {seconds:.0f} s"
    )


def resident(pid: str) -> int:
    status = Path("/proc", pid, "status").read_text()
    return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+) kB", status)))


def main() -> None:
    from shardline_bench.random_llama import write_random_llama  # kept out of the ranks' memory

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-shard", type=int, default=2)
    parser.add_argument("--quantize", choices=get_args(Quantize))
    arguments = parser.parse_args()
    ranks = arguments.num_shard
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(ranks) as pool:
        files = write_random_llama(Path(folder), SHAPE).glob("*.safetensors")
        parameters = sum(file.stat().st_size for file in files) / torch.bfloat16.itemsize
        print(f"{parameters / 1e9:.2f} billion parameters", flush=True)
        config = ModelConfig(folder=Path(folder), quantize=arguments.quantize)
        print(*pool.map(lambda rank: watch(config, rank, ranks), range(ranks)), sep="\n")


if __name__ == "__main__":
    main()
