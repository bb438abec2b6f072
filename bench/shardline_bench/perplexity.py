"""What each quantisation costs in perplexity and saves in memory, on the `cpu` backend."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import cross_entropy

from shardline_checkpoint.config import ModelConfig, Quantize
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.host import usable_cores
from shardline_checkpoint.hub import download_weights, locate
from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.collectives.base import Alone
from shardline_shards.inputs.synthetic import Prompt, synthetic_batch
from shardline_shards.models.load import load_model

_CHOICES: tuple[Quantize | None, ...] = (
    *(None, "int8", "fp8", "int4"),
    *("bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"),
)


def measure(config: ModelConfig, windows: Tensor) -> tuple[float, int]:
    """Perplexity over [windows, tokens], each scored alone, and the bytes of the weights."""
    backend = CpuBackend(getattr(torch, describe_model(config, 1).dtype), usable_cores())
    model = load_model(config, backend, Alone())
    length = windows.shape[1]
    blocks = math.ceil(length / backend.block_size)
    model.allocate([blocks] * len(model.cache_groups), length)
    tables, loss = [range(blocks)] * len(model.cache_groups), 0.0
    for tokens in windows:
        prompt = Prompt(tokens.tolist(), 0, tables)
        batch = synthetic_batch([prompt], backend.device, backend.block_size)
        loss += cross_entropy(model.logits(model.forward(batch))[:-1], tokens[1:]).item()
    return math.exp(loss / len(windows)), model.weight_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--windows", type=int, default=16, help="spread evenly over the text")
    parser.add_argument("--window-tokens", type=int, default=512)
    arguments = parser.parse_args()

    checkpoint = locate(arguments.model_id, None, None)
    download_weights(checkpoint)
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    tokens = torch.tensor(
        Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).encode(text).ids
    )
    if len(tokens) < arguments.window_tokens * arguments.windows:
        parser.error(f"the text has only {len(tokens)} tokens")
    stride = len(tokens) // arguments.windows
    windows = tokens.unfold(0, arguments.window_tokens, stride)[: arguments.windows]

    print(f"{'--quantize':<18}{'perplexity':>11}{'change':>9}{'weights':>12}")
    plain = None
    for quantize in _CHOICES:
        with torch.inference_mode():
            found, size = measure(ModelConfig(folder=checkpoint.folder, quantize=quantize), windows)
        plain = plain or found
        print(
            f"{quantize or 'none':<18}{found:>11.2f}{found / plain - 1:>+9.1%}{size / 1e6:>9.0f} MB"
        )


if __name__ == "__main__":
    main()
