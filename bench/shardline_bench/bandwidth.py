"""Decode speed of one shard, as a share of its device's memory bandwidth.

    python -m shardline_bench.bandwidth [--model-id ID] [--batch-sizes 1 8 32]

A decode step must read every weight and every cached key and value once, so that share says how
near the step is to its limit. Steps go straight to the shard's runner, with no router or HTTP.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import torch

from shardline_bench.direct import DirectShard
from shardline_bench.random_llama import SHAPES, write_random_llama
from shardline_checkpoint.config import DType, ModelConfig, Quantize
from shardline_checkpoint.hub import download_weights, locate
from shardline_shards.backends.base import AnyBackend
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
    parser.add_argument("--exact", action="store_true", help="As the server's flag")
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
    length = options.context + _UNTIMED_STEPS + options.steps
    direct = DirectShard(
        model,
        max(options.batch_sizes),
        options.context,
        length - options.context,
        exact=options.exact,
    )
    shard, ready = direct.shard, direct.ready
    bandwidth = options.bandwidth or _read_speed(shard, threads) / 1e9
    weights = ready.weight_bytes - _lookup_bytes(model.folder, shard.backend)
    print(f"{ready.device_name}, {bandwidth:.0f} GB/s; {ready.backend} backend, {ready.dtype}")
    print(f"A step reads {weights / 1e9:.2f} GB of weights; prompts have {options.context} tokens")
    groups = shard.model.cache_groups
    prefill = direct.run(list(direct.prompts()))
    print(f"Prefill: {max(options.batch_sizes) * options.context / prefill:.0f} tokens/s")
    print(f"{'batch':>5} {'ms/step':>8} {'tokens/s':>9} {'GB/s':>7} {'share':>6}")
    for size in options.batch_sizes:
        steps = direct.decodes(size, _UNTIMED_STEPS + options.steps)
        direct.run(steps[:_UNTIMED_STEPS])
        seconds = direct.run(steps[_UNTIMED_STEPS:]) / options.steps
        keys = length - options.steps / 2
        cached = size * sum(
            min(keys, window or keys) * each + state for window, each, state in groups
        )
        speed = (weights + cached) / seconds / 1e9
        figures = f"{seconds * 1000:8.2f} {size / seconds:9.0f} {speed:7.1f}"
        print(f"{size:5} {figures} {speed / bandwidth:6.0%}", flush=True)
        if size == 1:
            alone = speed / bandwidth
    if ready.device == "cuda" and 1 in options.batch_sizes:
        print(f"One stream has {alone:.0%}, and the target for Llama-3-8B on an H100 is 80%")


def _read_speed(shard: Shard, threads: int) -> float:
    """Bytes a second: the best of several sums over far more data than any cache holds."""
    if shard.backend.name == "cpu":  # its kernels read faster than torch sums
        from shardline_bench.limits import Machine

        return Machine().best_read_speed()
    hardware, serving_threads = shard.hardware, torch.get_num_threads()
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
