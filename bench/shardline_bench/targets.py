"""The CUDA backend against its targets for one H100. Steps go straight to the shard.

python -m shardline_bench.targets throughput FOLDER
python -m shardline_bench.targets synchronisation
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from shardline_bench.direct import DirectShard
from shardline_bench.random_llama import write_random_llama
from shardline_checkpoint.config import ModelConfig

# TensorRT-LLM's published figure for Llama-3-8B in FP8, at 1,000 tokens in and 1,000 out.
TARGET_TOKENS_PER_SECOND = 15_220
# gpt-oss-20b, but for its depth of 24: layers of its two kinds alternate.
GPT_OSS = {
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "vocab_size": 201_088,
}


@torch.inference_mode()
def throughput(folder: Path, sequences: int, tokens: int) -> None:
    """Reply tokens over the time of prompts and replies together, with an 8-bit cache."""
    model = ModelConfig(folder=folder, quantize="fp8", kv_cache_dtype="fp8_e4m3fn")
    direct = DirectShard(model, sequences, tokens, tokens, prompts_at_once=min(sequences, 8))
    print(f"{direct.ready.device_name}; {direct.ready.backend} backend", *direct.ready.fallbacks)
    prefill = direct.run(list(direct.prompts()))
    print(f"{sequences} prompts of {tokens} tokens took {prefill:.1f} s", flush=True)
    decode = direct.run(direct.decodes(sequences, tokens - 1))
    print(f"Replies as long took {decode:.1f} s")
    speed = sequences * tokens / (prefill + decode)
    print(
        f"{speed:.0f} tokens/s: {speed / TARGET_TOKENS_PER_SECOND:.0%} of the target for "
        f"Llama-3-8B on an H100, which is {TARGET_TOKENS_PER_SECOND}"
    )


@torch.inference_mode()
def synchronisation() -> None:
    """torch raises if the launch of a step waits for the GPU."""
    with TemporaryDirectory() as scratch:
        folder = write_random_llama(Path(scratch), GPT_OSS, compact=True, family="gpt_oss")
        direct = DirectShard(ModelConfig(folder=folder), 8, 300, 4, prompts_at_once=7)
    steps = [*direct.prompts(), *direct.decodes(8, 3)]  # the first has no graph
    if direct.ready.fallbacks:
        raise SystemExit("\n".join(direct.ready.fallbacks))
    earlier = None
    for step in steps:  # each is launched while the one before it may still run
        torch.cuda.set_sync_debug_mode("error")
        launched = direct.runner.launch(step)
        torch.cuda.set_sync_debug_mode("default")
        if earlier:
            earlier.result()
        earlier = launched
    launched.result()
    print(
        f"{direct.ready.backend} backend: {len(steps)} steps in gpt-oss-20b's shapes never waited"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("synchronisation")
    add = commands.add_parser("throughput").add_argument
    add("folder", type=Path)
    add("--sequences", type=int, default=384, help="Their cache takes 50 GB in Llama-3-8B")
    add("--tokens", type=int, default=1000, help="Of each prompt, and of each reply")
    options = parser.parse_args()
    if options.command == "throughput":
        if min(options.sequences, options.tokens) < 1:
            parser.error("--sequences and --tokens must be at least 1")
        throughput(options.folder, options.sequences, options.tokens)
    elif torch.cuda.is_available():
        synchronisation()
    else:
        parser.error("only a GPU can be waited for, and torch sees none")


if __name__ == "__main__":
    main()
