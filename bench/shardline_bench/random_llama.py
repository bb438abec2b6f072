"""A Llama checkpoint with random weights and a tokenizer, made with no network.

python -m shardline_bench.random_llama SHAPE FOLDER
"""

import argparse
import json
import random
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from shardline_bench.traffic.prompts import synthetic

_LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
SHAPES = {
    "llama-3-8b": _LLAMA_3_8B,
    "small": _LLAMA_3_8B
    | {
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
}
_PERIOD = 1_000_003  # of the noise; a prime, so that no two rows of a matrix are the same
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}  # Llama's ids 0 to 2


def write_random_llama(
    folder: Path, shape: dict[str, int], *, compact: bool = False, family: str = "llama"
) -> Path:
    """Every matrix is a view of one buffer of noise, so memory never holds the model.

    safetensors stores each in full. torch's own format, which `compact` asks for, stores the buffer
    once: 1 GB for an 8B model's 16. A shard still makes its own copy of every matrix.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **shape, dtype="bfloat16")
    with torch.device("meta"):
        outline = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    config.save_pretrained(folder)
    period = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0)) * 0.02
    noise = period.bfloat16().repeat(max(x.numel() for x in outline.values()) // _PERIOD + 2)
    starts, weights = random.Random(0).sample(range(_PERIOD), len(outline)), {}
    for (name, like), start in zip(outline.items(), starts, strict=True):
        values = noise[start : start + like.numel()].view(like.shape)
        weights[name] = values if like.dim() > 1 else values + 1
    if compact:
        torch.save(weights, folder / "pytorch_model.bin")
        return folder
    files = {name: f"{name}.safetensors" for name in weights}
    for name, values in weights.items():
        save_file({name: values}, folder / files[name])
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Each word of `shardline bench` is one token, and nearly every id is a whole word."""
    words = sorted(set(str(next(synthetic(random.Random(0), 10_000, 0)).content).split()))
    tokens = [*_SPECIAL.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġ{word}" for word in words]  # Ġ is a space
    tokens += [f"Ġw{number}" for number in range(len(tokens), vocab_size)]
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(ids, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **_SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path, help="New or empty")
    options = parser.parse_args()
    folder, shape, began = options.folder, SHAPES[options.shape], time.monotonic()
    if folder.is_file() or any(folder.glob("*")):
        parser.error(f"{folder} is not an empty folder")
    write_tokenizer(write_random_llama(folder, shape, compact=True), shape["vocab_size"])
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(f"Wrote {size / 1e9:.2f} GB to {folder} in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
