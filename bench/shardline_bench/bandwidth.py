"""Decode speed of one shard, as a share of its device's memory bandwidth.

    python -m shardline_bench.bandwidth [--model-id ID] [--batch-sizes 1 8 32]

A decode step must read every weight and every cached key and value once, so that share says how
near the step is to its limit. Steps go straight to the shard's runner, with no router or HTTP.
"""

import argparse
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import torch

from shardline_bench.random_llama import SHAPES, write_random_llama
from shardline_checkpoint.cache import CacheGroup
from shardline_checkpoint.config import DType, ModelConfig, Quantize
from shardline_checkpoint.hub import download_weights, locate
from shardline_proto import shard_pb2
from shardline_proto.shard_config import ShardConfig
from shardline_shards.backends.base import AnyBackend
from shardline_shards.hardware.base import Hardware
from shardline_shards.inputs.synthetic import Prompt, synthetic_decodes, synthetic_step
from shardline_shards.worker.results import Launched
from shardline_shards.worker.runner import Runner
from shardline_shards.worker.shard import Shard

_LLAMA_3_8B = SHAPES["llama-3-8b"]
_UNTIMED_STEPS = 4


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model-id", help="By default, random weights in Llama-3-8B's shapes")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32, 128, 256])
    parser.add_argument("--context", type=int, default=512, help="Tokens of each prompt")
    parser.add_argument("--steps", type=int, default=64, help="Decode steps to time")
    parser.add_argument("--dtype", choices=get_args(DType))
    parser.add_argument("--quantize", choices=get_args(Quantize))
    parser.add_argument("--bandwidth", type=float, help="In GB/s; by default a read is timed")
    options = parser.parse_args(argv)
    if min(*options.batch_sizes, options.context, options.steps) < 1:
        parser.error("--batch-sizes, --context and --steps must be at least 1")
    with TemporaryDirectory() as scratch:
        if options.model_id:
            checkpoint = locate(options.model_id, None, None)
            download_weights(checkpoint)
            folder = checkpoint.folder
        else:
            folder = write_random_llama(Path(scratch), _LLAMA_3_8B, compact=True)
        _report(ModelConfig(folder=folder, dtype=options.dtype, quantize=options.quantize), options)


@torch.inference_mode()
def _report(model: ModelConfig, options: argparse.Namespace) -> None:
    threads = torch.get_num_threads()
    shard = Shard.load(ShardConfig.alone(model, "cuda" if torch.cuda.is_available() else "cpu"))
    bandwidth = options.bandwidth or _read_speed(shard.hardware, threads) / 1e9
    most, length = max(options.batch_sizes), options.context + _UNTIMED_STEPS + options.steps
    blocks = -(-length // shard.backend.block_size)
    runner, ready = shard.start(
        shard_pb2.Start(
            max_sequences=most,
            max_sequence_tokens=length,
            max_step_tokens=most * blocks * shard.backend.block_size,  # so no window is cut short
            withheld_tokens=most * blocks * shard.backend.block_size - max(most, options.context),
            max_cache_tokens=most * blocks * shard.backend.block_size,
            max_states=most,
        )
    )
    weights = ready.weight_bytes - _lookup_bytes(model.folder, shard.backend)
    print(f"{ready.device_name}, {bandwidth:.0f} GB/s; {ready.backend} backend, {ready.dtype}")
    print(f"A step reads {weights / 1e9:.2f} GB of weights; prompts have {options.context} tokens")
    depth, groups = 1 + ready.asynchronous, shard.model.cache_groups
    _run(runner, _prompts(most, options.context, blocks, groups), depth)
    print(f"{'batch':>5} {'ms/step':>8} {'tokens/s':>9} {'GB/s':>7} {'share':>6}")
    for size in options.batch_sizes:
        steps = [synthetic_decodes(groups, size, at) for at in range(options.context, length)]
        _run(runner, steps[:_UNTIMED_STEPS], depth)
        seconds = _run(runner, steps[_UNTIMED_STEPS:], depth) / options.steps
        keys = length - options.steps / 2
        cached = size * sum(
            min(keys, window or keys) * each + state for window, each, state in groups
        )
        speed = (weights + cached) / seconds / 1e9
        figures = f"{seconds * 1000:8.2f} {size / seconds:9.0f} {speed:7.1f}"
        print(f"{size:5} {figures} {speed / bandwidth:6.0%}", flush=True)


def _prompts(
    count: int, context: int, blocks: int, groups: Sequence[CacheGroup]
) -> Iterator[shard_pb2.Step]:
    for slot in range(count):
        ids = [(slot + position) % 256 for position in range(context)]
        table = range(slot, count * blocks, count)  # interleaved, as in a busy server
        yield synthetic_step([Prompt.held_in(groups, table, ids, 0)], slot)


def _run(runner: Runner, steps: Iterable[shard_pb2.Step], depth: int) -> float:
    """Seconds until the last result, with `depth` steps in flight."""
    began, flying = time.perf_counter(), deque[Launched]()
    for step in steps:
        flying.append(runner.launch(step))
        if len(flying) == depth:
            flying.popleft().result()
    for launched in flying:
        launched.result()
    return time.perf_counter() - began


def _read_speed(hardware: Hardware, threads: int) -> float:
    """Bytes a second: the best of several sums over far more data than any cache holds."""
    serving_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    data, timings = torch.ones(1 << 28, device=hardware.device), []
    for _ in range(10):
        began = hardware.mark()
        data.sum()
        ended = hardware.mark()
        ended.synchronize()
        timings.append(began.elapsed_time(ended) / 1000)
    torch.set_num_threads(serving_threads)
    return data.nbytes / min(timings)


def _lookup_bytes(folder: Path, backend: AnyBackend) -> int:
    """An embedding table that is not also the output head: a step reads only a row of it."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(folder).get_text_config()
    if config.tie_word_embeddings:
        return 0
    sample = (torch.randn(1024, config.hidden_size) * 0.02).to(backend.dtype)
    return int(backend.matrix_bytes(backend.matrix(sample)) * config.vocab_size / len(sample))


if __name__ == "__main__":
    main()
