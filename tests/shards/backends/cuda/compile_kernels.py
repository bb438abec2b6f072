"""Compiles, without a GPU, what the backend launches for a layer or a layout, and prints JSON.

It is a process of its own, since it replaces Triton's driver.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from shardline_checkpoint.routing import Routing
from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.backends.mixture import Experts, Router
from shardline_shards.backends.samples import random_recurrence
from tests.shards.backends.cpu.cases import batch_of, qkv_width, random_attention, random_norm
from tests.shards.backends.layouts import random_weight
from tests.shards.backends.recurrences import (
    poisoned_pools,
    random_gated_norm,
    state_batch,
)

# (width, MLP width, attention) on one rank.
LAYERS = {
    "Llama-3-8B": (4096, 14336, {"heads": 32, "kv_heads": 8, "size": 128}),
    "Llama-3-70B": (8192, 14336, {"heads": 32, "kv_heads": 4, "size": 128}),  # on two
    "Gemma": (
        3584,
        14336,
        {"heads": 16, "kv_heads": 8, "size": 256, "normed": True, "window": 4096, "soft_cap": 50.0},
    ),
    "gpt-oss": (2880, 2880, {"heads": 64, "kv_heads": 8, "size": 64, "sinks": True, "window": 128}),
    "Gemma-4": (
        2816,
        2112,
        {"heads": 16, "kv_heads": 2, "size": 512, "normed": True, "values_normed": True},
    ),
    "DeepSeek-V3": (  # on eight
        7168,
        2304,
        {"heads": 16, "kv_heads": 1, "size": 576, "rotated": 64, "latent": 512},
    ),
    "GPT-2": (768, 3072, {"heads": 12, "kv_heads": 12, "size": 64, "rotated": 0}),
}
ACTIVATIONS = {"Gemma": "gelu_tanh", "GPT-2": "gelu"}
# The layer on one rank, and the size of its norm's groups.
RECURRENCES = {
    "Qwen3.5-27B": ((True, 48, 16, 128, 128, 4), 128),
    "Granite-4": ((False, 64, 1, 128, 64, 4), 8192),  # on two
}
# The layout, and how experts are chosen.
MIXTURES = {
    "gpt-oss experts": ("mxfp4", Routing(count=32, chosen=4, renormalize=True)),
    "DeepSeek experts": (
        "fp8-block",
        Routing(count=256, chosen=8, renormalize=True, sigmoid=True, groups=8, chosen_groups=4),
    ),
}


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps a table of compiled kernels for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def run_layer(name, dtype, cache_dtype=None, exact=False):
    width, hidden, options = LAYERS[name]
    cache_dtype = cache_dtype and getattr(torch, cache_dtype)
    backend = CudaBackend(torch.device("cpu"), dtype, cache_dtype=cache_dtype, exact=exact)
    attention = random_attention(**options)
    x, norm = torch.zeros(1, width, dtype=dtype), random_norm(width, centered=name == "GPT-2")
    backend.add_norm(x, None, norm)
    backend.add_norm(x, x.clone(), norm)
    inputs = 512 if exact else 1
    up = backend.matrix(torch.zeros(2 * hidden, inputs), gated=name != "GPT-2")
    if exact:
        backend.linear_by_head(x[:, :512], backend.head_matrices(torch.zeros(4, 512, 128)))
    backend.linear(x[:, :inputs], up, ACTIVATIONS.get(name, "silu"))
    cache = backend.cache(1, attention.kv_heads, attention.head_size, not attention.latent)
    # Counts of 1 and of 16 are where Triton would specialise, and so compile in mid-service.
    for rows, start, end in [
        (1, 8191, 8192),
        (99, 1500, 1501),
        (1, 0, 16),
        (16, 0, 2),
        (3, 9, 600),
    ]:
        batch = batch_of([([0] * -(-end // 16), start, end)] * rows)
        qkv = torch.zeros(len(batch.positions), qkv_width(attention), dtype=dtype)
        backend.attend(qkv, cache, batch, attention)


def run_layout(name, dtype, float8=False):
    backend = CudaBackend(torch.device("cpu"), dtype, float8=float8)
    matrix = backend.matrix(random_weight(name, 64, 4096))
    for rows in (1, 16, 99):
        backend.linear(torch.zeros(rows, 4096, dtype=dtype), matrix)
        backend.embed(torch.zeros(rows, dtype=torch.int32), matrix)


def run_recurrence(name, dtype):
    shape, group_size = RECURRENCES[name]
    backend, layer = CudaBackend(torch.device("cpu"), dtype), random_recurrence(*shape)
    norm = random_gated_norm(layer.width, group_size, not layer.delta_rule)
    for sequences, length in [(1, 1), (16, 1), (3, 16)]:
        x = torch.zeros(sequences * length, layer.inputs, dtype=dtype)
        batch = state_batch([(0, [0] * length)] * sequences)
        y = backend.recur(x, poisoned_pools(layer, 1), batch, 0, layer)
        squares = backend.group_squares(y, x, norm) if group_size > layer.width else None
        backend.gated_norm(y, x, norm, squares)


def run_mixture(name, dtype, float8=False):
    layout, routing = MIXTURES[name]
    backend = CudaBackend(torch.device("cpu"), dtype, float8=float8)
    router = Router(backend.matrix(torch.zeros(routing.count, 1024)), routing)
    ups = [backend.matrix(random_weight(layout, 512, 1024), gated=True)] * routing.count
    downs = [backend.matrix(random_weight(layout, 1024, 256))] * routing.count
    experts = backend.experts(Experts(ups, downs, "silu"))
    for rows in (1, 16, 99):
        x = torch.zeros(rows, 1024, dtype=dtype)
        backend.mix(x, experts, backend.route(x, router))


def run_sampler(name, dtype):
    reductions = CudaBackend.reductions
    for rows in (1, 16, 99):
        x = torch.zeros(rows, 128_256)
        reductions.total(reductions.softmax(x).view(rows, -1, 256))
        reductions.threshold(reductions.log_softmax(x), x, reductions.total(x)[:, None])


def resources(binary):
    """Registers for each thread, and the bytes of its stack, where spilled registers go."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
    return {"registers": int(usage[1]), "stack": int(usage[2])}


def compile_case(name, dtype, capability, *options):
    compiled, run = {}, JITFunction.run

    def compile_only(kernel, *args, **kwargs):
        binary = run(kernel, *args, **kwargs | {"warmup": True})
        compiled[binary.hash] = binary

    triton.runtime.driver.set_active(AbsentGpu(capability))
    JITFunction.run = compile_only
    runs = dict.fromkeys(LAYERS, run_layer) | dict.fromkeys(RECURRENCES, run_recurrence)
    runs |= dict.fromkeys(MIXTURES, run_mixture) | {"sampler": run_sampler}
    runs.get(name, run_layout)(name, getattr(torch, dtype), *options)
    JITFunction.run = run
    return list(compiled.values())


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        summaries = [
            {
                "name": binary.name,
                "shared": binary.metadata.shared,
                "cubin": len(binary.asm["cubin"]),
                "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async", binary.asm["ptx"])),
                "float8": bool(re.search(r"mma.*\.e4m3\.e4m3", binary.asm["ptx"])),
                "pipelined": "cp.async" in binary.asm["ptx"],
                **resources(binary),
            }
            for binary in compile_case(*case)
        ]
        print(json.dumps(summaries), flush=True)
