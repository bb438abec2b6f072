"""Refuses a model that cannot fit in memory before its weights are downloaded."""

from dataclasses import replace

from shardline_checkpoint.adapters.targets import slot_values
from shardline_checkpoint.cache import BLOCK_SIZE, CacheSizes, blocks_for
from shardline_checkpoint.config import ModelConfig, Quantize
from shardline_checkpoint.describe import ModelFacts, describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.model_layout import Layout
from shardline_launcher.config.hardware import Placement
from shardline_proto.flags import ShardFlags
from shardline_router.config import Limits

SHARD_COUNTS = (2, 4, 8, 16)
QUANTIZATIONS: tuple[Quantize, ...] = ("int8", "int4")
CUDA_RESERVE = 2 << 30  # bytes: the CUDA context, the headroom that warm-up keeps, and a small step


def adapter_bytes(facts: ModelFacts, limits: Limits, rank: int, world_size: int) -> int:
    if not (facts.spec and limits.max_loras and limits.max_lora_rank):
        return 0
    layout = Layout(facts.spec, rank, world_size, facts.format.group_size)
    item = 4 if facts.dtype == "float32" else 2
    return limits.max_loras * slot_values(layout, limits.max_lora_rank) * item


def check_fit(
    model: ModelConfig,
    placement: Placement,
    flags: ShardFlags,
    limits: Limits,
    tokens: int,
    host_memory: int,
) -> None:
    """`tokens` is the smallest cache that the limits allow. Warm-up has the last word."""
    on_gpus = placement.device == "cuda"
    here = placement.ranks_here
    used = len(here or range(placement.world_size)) * placement.replicas
    memories = [gpu.memory for gpu in placement.gpus[:used]]
    if flags.skip_memory_check or None in memories:
        return
    available = min(filter(None, memories)) * flags.cuda_memory_fraction if on_gpus else host_memory
    # Only a shard finds out whether its kernels have fixed point, so this assumes the best.
    fixed_point = not on_gpus and flags.backend != "reference"
    sizes = CacheSizes((), limits.places, limits.max_batch_prefill_tokens)

    def need(config: ModelConfig, world_size: int) -> int:
        facts = describe_model(config, world_size, fixed_point=fixed_point)
        if facts.weight_bytes is None or facts.cache_groups is None:
            return 0
        size = blocks_for(tokens)
        caches = [
            BLOCK_SIZE * sum(sizes.needed(g.window, size) * g.bytes_per_token for g in groups)
            + groups[-1].state_bytes * (1 + (limits.max_recurrent_states or 1))
            for groups in facts.cache_groups
        ]
        ranks = [
            facts.weight_bytes[rank] + caches[rank] + adapter_bytes(facts, limits, rank, world_size)
            for rank in here or range(world_size)
        ]
        return max(ranks) + CUDA_RESERVE if on_gpus else sum(ranks) * placement.replicas

    def fits(config: ModelConfig, world_size: int) -> bool:
        try:
            return need(config, world_size) <= available
        except SetupError:
            return False

    needed = need(model, placement.world_size)
    if needed <= available:
        return
    more = () if here else (count for count in SHARD_COUNTS if count > placement.world_size)
    kinds = (k for k in QUANTIZATIONS if fits(replace(model, quantize=k), placement.world_size))
    remedies = [f"--num-shard {count}" for count in more if fits(model, count)][:1]
    remedies += [f"--quantize {kind}" for kind in kinds][:1]
    if fits(replace(model, kv_cache_dtype="fp8_e4m3fn"), placement.world_size):
        remedies.append("--kv-cache-dtype fp8_e4m3fn")
    advice = f"It would fit with {' or with '.join(remedies)}. " if remedies else ""
    raise SetupError(
        f"the model and a cache of {tokens} tokens need {needed / 2**30:.1f} GiB "
        f"{'on each GPU' if on_gpus else 'on this host'}, and there are "
        f"{available / 2**30:.1f} GiB{'' if on_gpus else ', not counting swap'}. "
        f"{advice}To try anyway, give --skip-memory-check."
    )
