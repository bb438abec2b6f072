"""What each quantisation costs in perplexity and gains in memory and speed, on a CPU."""

import argparse
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, get_args

import torch
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.functional import cross_entropy

from shardline_checkpoint.config import ModelConfig, Quantize, QuantizeHead
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.hub import download_weights, locate
from shardline_proto import shard_pb2
from shardline_proto.shard_config import ShardConfig
from shardline_shards.inputs.synthetic import (
    Prompt,
    synthetic_batch,
    synthetic_decodes,
    synthetic_step,
)
from shardline_shards.worker.shard import Shard

_CHOICES = (
    *("int8", "fp8", "int4", "int4+int8", "int4+int4"),
    *("bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"),
)
_CONTEXT, _STEPS, _TURN = 128, 128, 8  # of the streams that are timed


def _load(config: ModelConfig, int8_activations: bool) -> Shard:
    return Shard.load(replace(ShardConfig.alone(config, "cpu"), int8_activations=int8_activations))


def measure(
    config: ModelConfig, windows: Tensor, int8_activations: bool = True
) -> tuple[float, int]:
    """Perplexity over [windows, tokens], each scored alone, and the bytes of the weights."""
    shard = _load(config, int8_activations)
    model, backend, length = shard.model, shard.backend, windows.shape[1]
    blocks = math.ceil(length / backend.block_size)
    model.allocate([blocks] * len(model.cache_groups), length)
    loss = 0.0
    for tokens in windows:
        prompt = Prompt.held_in(model.cache_groups, range(blocks), tokens.tolist(), 0)
        batch = synthetic_batch([prompt], backend.device, backend.block_size)
        loss += cross_entropy(model.logits(model.forward(batch))[:-1], tokens[1:]).item()
    return math.exp(loss / len(windows)), model.weight_bytes


def _tokens_per_second(configs: Sequence[ModelConfig], int8_activations: bool) -> list[float]:
    """From each one's median step, sampling included. They take turns, since a host is noisy."""
    streams = [_stream(config, int8_activations) for config in configs]
    seconds: list[list[float]] = [[] for _ in streams]
    for _ in range(_STEPS // _TURN):
        for own, stream in zip(seconds, streams, strict=True):
            own += islice(stream, _TURN)
    return [1 / statistics.median(own) for own in seconds]


def _stream(config: ModelConfig, int8_activations: bool) -> Iterator[float]:
    """The seconds of each step."""
    shard = _load(config, int8_activations)
    length = _CONTEXT + _STEPS + shard.backend.block_size
    runner, _ = shard.start(
        shard_pb2.Start(
            max_sequences=1,
            max_sequence_tokens=length,
            max_step_tokens=length,
            max_cache_tokens=length,
        )
    )
    groups, blocks = shard.model.cache_groups, range(length // shard.backend.block_size)
    runner.launch(synthetic_step([Prompt.held_in(groups, blocks, range(_CONTEXT), 0)])).result()
    for position in range(_CONTEXT, _CONTEXT + _STEPS):
        step = synthetic_decodes(groups, 1, position)
        began = time.perf_counter()
        runner.launch(step).result()
        yield time.perf_counter() - began


def _choice(text: str) -> tuple[str, dict[str, Any]]:
    layers, _, head = text.partition("+")
    if layers not in ("none", *get_args(Quantize)) or head not in ("", *get_args(QuantizeHead)):
        raise argparse.ArgumentTypeError(f"{text} is not like int4, int4+int8 or none+int8")
    return text, {"quantize": None if layers == "none" else layers, "quantize_head": head or None}


def _fetch(model_id: str) -> ModelConfig:
    checkpoint = locate(model_id, None, None)
    download_weights(checkpoint)
    return ModelConfig(folder=checkpoint.folder)


@torch.inference_mode()
def _report(
    rows: Sequence[tuple[str, ModelConfig]], windows: Tensor, speed: bool, int8_activations: bool
) -> None:
    width, plain = max(18, *(len(name) + 2 for name, _ in rows)), None
    print(f"{'--quantize':<{width}}{'perplexity':>11}{'change':>9}{'weights':>12}")
    names, configs = [], []  # of the rows that load
    for name, config in rows:
        try:
            found, size = measure(config, windows, int8_activations)
        except SetupError as error:
            if plain is None:
                raise
            print(f"{name:<{width}}{error}", flush=True)
            continue
        plain = plain or found
        line = f"{name:<{width}}{found:>11.2f}{found / plain - 1:>+9.1%}{size / 1e6:>9.0f} MB"
        print(line, flush=True)
        names.append(name)
        configs.append(config)
    if speed:
        for name, rate in zip(names, _tokens_per_second(configs, int8_activations), strict=True):
            print(f"{name:<{width}}{rate:>11.0f} tokens/s")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--windows", type=int, default=16, help="spread evenly over the text")
    parser.add_argument("--window-tokens", type=int, default=512)
    parser.add_argument(
        "--choices",
        nargs="*",
        type=_choice,
        default=list(map(_choice, _CHOICES)),
        metavar="QUANTIZE[+HEAD]",
        help=f"values of --quantize and --quantize-head; default: {' '.join(_CHOICES)}",
    )
    parser.add_argument(
        "--checkpoints", nargs="+", default=[], metavar="ID", help="quantised copies of the model"
    )
    parser.add_argument("--speed", action="store_true", help="time one stream's decoding too")
    parser.add_argument("--int8-activations", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args(argv)

    model = _fetch(arguments.model_id)
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())
    tokens = torch.tensor(
        Tokenizer.from_file(str(model.folder / "tokenizer.json")).encode(text).ids
    )
    if len(tokens) < arguments.window_tokens * arguments.windows:
        parser.error(f"the text has only {len(tokens)} tokens")
    stride = len(tokens) // arguments.windows
    windows = tokens.unfold(0, arguments.window_tokens, stride)[: arguments.windows]

    rows = [("none", model)]
    rows += [(name, replace(model, **flags)) for name, flags in arguments.choices]
    rows += [(Path(name).name, _fetch(name)) for name in arguments.checkpoints]
    _report(rows, windows, arguments.speed, arguments.int8_activations)


if __name__ == "__main__":
    main()
