"""Refuses a model that cannot fit in memory before its weights are downloaded."""

from dataclasses import replace

from shardline_checkpoint.config import ModelConfig, Quantize
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_launcher.config.hardware import Placement

SHARD_COUNTS = (2, 4, 8, 16)
QUANTIZATIONS: tuple[Quantize, ...] = ("bitsandbytes", "bitsandbytes-nf4")
CUDA_RESERVE = 2 << 30  # bytes: the CUDA context, the headroom that warm-up keeps, and a small step


def check_fit(
    model: ModelConfig, placement: Placement, tokens: int, fraction: float, host_memory: int
) -> None:
    """`tokens` is the smallest cache that the limits allow. Warm-up has the last word."""
    on_gpus = placement.device == "cuda"
    sizes = [gpu.memory for gpu in placement.gpus[: placement.world_size * placement.replicas]]
    if None in sizes:
        return
    available = (
        int(min(filter(None, sizes)) * fraction) if on_gpus else host_memory * placement.hosts
    )

    def need(config: ModelConfig, world_size: int) -> int:
        facts = describe_model(config, world_size)
        if facts.weight_bytes is None or facts.cache_bytes_per_token is None:
            return 0
        per_rank = zip(facts.weight_bytes, facts.cache_bytes_per_token, strict=True)
        ranks = [weights + tokens * per_token for weights, per_token in per_rank]
        return max(ranks) + CUDA_RESERVE if on_gpus else sum(ranks) * placement.replicas

    def fits(config: ModelConfig, world_size: int) -> bool:
        try:
            return need(config, world_size) <= available
        except SetupError:
            return False

    needed = need(model, placement.world_size)
    if needed <= available:
        return
    counts = (
        count for count in SHARD_COUNTS if count > placement.world_size and fits(model, count)
    )
    kinds = (k for k in QUANTIZATIONS if fits(replace(model, quantize=k), placement.world_size))
    remedies = [f"--num-shard {count}" for count in counts][:1]
    remedies += [f"--quantize {kind}" for kind in kinds][:1]
    advice = f"It would fit with {' or with '.join(remedies)}" if remedies else "No one flag helps"
    raise SetupError(
        f"the model and a cache of {tokens} tokens need {needed / 2**30:.1f} GiB "
        f"{'on each GPU' if on_gpus else 'of memory'}, and there are {available / 2**30:.1f} GiB. "
        f"{advice}."
    )
