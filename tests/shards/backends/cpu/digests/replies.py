"""Prints a digest of each checkpoint's tokens and logprobs, under every kind of sampling.

    python -m tests.shards.backends.cpu.digests.replies BUILD FOLDER[:DTYPE[:QUANTIZE]]...

Two machines that print the same for the same folders give the same answers.
"""

import hashlib
import sys
from pathlib import Path

import torch

from shardline_checkpoint.config import ModelConfig
from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.collectives.base import Alone
from shardline_shards.hardware.cpu import Cpu
from shardline_shards.models.load import load_model
from shardline_shards.worker.runner import Runner
from tests.shards.worker.harness import Steps, accelerated, bounds

BLOCKS = 32
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": 0.2}
REQUESTS = [
    {"logprobs": "raw", "score_prompt": True},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "logit_bias": {3: 1.7}},
    {"temperature": 1.3, "min_p": 0.02, "typical_p": 0.8},
    {"temperature": 1.0, "share_penalty": 0.9, "watermark_gamma": 0.5, "watermark_delta": 2.0},
]


@torch.inference_mode()
def digest(build, folder, dtype="bfloat16", quantize=None):
    backend = CpuBackend(getattr(torch, dtype), 2, build, int8_activations=True)
    config = ModelConfig(folder=Path(folder), dtype=dtype, quantize=quantize)
    model = load_model(config, backend, Alone())
    forward = accelerated(model, backend, BLOCKS, 64)
    runner = Runner(model, forward, Cpu(), Alone(), bounds(), backend)
    recurrent = model.cache_groups[-1].recurrent
    steps, found = Steps(BLOCKS, len(model.cache_groups) - recurrent, recurrent), hashlib.sha256()
    for slot, fields in enumerate(REQUESTS):
        fields = {"logprobs": "processed", "top_n": 5, "seed": slot} | PENALTIES | fields
        steps.prompt(slot, range(5 + slot, 40 if slot == 0 else 12), **fields)
    for _ in range(8):
        result = steps.run(runner)
        assert list(result.token_counts) == [1] * len(REQUESTS)
        result.ClearField("forward_seconds")
        found.update(result.SerializeToString())
        for slot in range(len(REQUESTS)):
            steps.row(slot)
    return found.hexdigest()[:16]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case in sys.argv[2:]:
        print(digest(sys.argv[1], *case.split(":")), Path(case).name, flush=True)
