"""Saves a real model in each quantised format, for `python -m shardline_bench.perplexity`."""

import argparse
from functools import partial
from pathlib import Path

from shardline_checkpoint.hub import download_weights, locate
from tests.quantized import awq, compressed, fp8_blocks, gptq, save_quantized, scheme

# Groups of 64, since SmolLM2's rows are not whole groups of 128.
PACKERS = {
    "fp8-tensor": lambda floats: compressed(floats, "FP8"),
    "fp8-block": fp8_blocks,
    "compressed-int8": lambda floats: compressed(floats, "W8A8"),
    "compressed-int4": lambda floats: compressed(floats, scheme(num_bits=4, group_size=64)),
    "awq": partial(awq, group_size=64),
    "gptq": partial(gptq, group_size=64),
    "gptq-desc-act": partial(gptq, group_size=64, desc_act=True),
    "mxfp4": lambda floats: compressed(floats, "MXFP4A16"),
    "nvfp4": lambda floats: compressed(floats, "NVFP4A16"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets a folder for each format")
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=PACKERS, default=PACKERS)
    arguments = parser.parse_args()
    checkpoint = locate(arguments.model_id, None, None)
    download_weights(checkpoint)
    for name in arguments.formats:
        print(save_quantized(checkpoint.folder, arguments.folder / name, PACKERS[name]), flush=True)


if __name__ == "__main__":
    main()
