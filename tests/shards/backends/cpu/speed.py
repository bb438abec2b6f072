"""Prints the speed of each packed layout's product, as a multiple of NF4's.

    python -m tests.shards.backends.cpu.speed [--builds avx2] [--layouts q4_k] [--megabytes 0]

It times one thread's CPU time, takes turns with NF4, and keeps each side's best time.
"""

import argparse
import time

import torch

from shardline_shards import _kernels
from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.backends.packed import stack
from tests.shards.backends.layouts import LAYOUTS, random_weight

SLAB = 64  # outputs, which a larger matrix repeats
OUTPUTS = 512  # of the matrix for several rows


def seconds(cpu, x, matrix):
    start = time.thread_time()
    cpu.linear(x, matrix)
    return time.thread_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--builds", nargs="+", default=_kernels.instruction_sets()[:1])
    parser.add_argument("--layouts", nargs="+", default=list(LAYOUTS), choices=LAYOUTS)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 8, 96])
    parser.add_argument("--inputs", type=int, default=2048)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--int8", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--megabytes", type=int, default=64, help="of NF4, for one row")
    options = parser.parse_args()
    torch.set_num_threads(1)
    large = max(OUTPUTS, options.megabytes * 2**20 * 16 // 9 // options.inputs)

    def matrices(build, name):
        cpu, slab = (
            CpuBackend(getattr(torch, options.dtype), 1, build, int8_activations=options.int8),
            random_weight(name, SLAB, options.inputs),
        )
        return cpu, [cpu.matrix(stack([slab] * (size // SLAB))) for size in (large, OUTPUTS)]

    for build in options.builds:
        print(f"{build:14}", *(f"{f'{rows} rows':>8}" for rows in options.rows), "  GB/s at 1 row")
        _, baselines = matrices(build, "nf4")
        for name in options.layouts:
            cpu, ours = matrices(build, name)
            ratios, rate = [], ""
            for rows in options.rows:
                x, pair = torch.randn(rows, options.inputs), (baselines[rows > 1], ours[rows > 1])
                turns = [[seconds(cpu, x, each) for each in pair] for _ in range(options.repeats)]
                nf4, own = map(min, zip(*turns, strict=True))
                ratios.append(f"{nf4 / own:8.2f}")
                if rows == 1:
                    rate = f"{cpu.matrix_bytes(ours[0]) / own / 1e9:8.1f}"
            print(f"{name:14}", *ratios, rate, flush=True)


if __name__ == "__main__":
    main()
