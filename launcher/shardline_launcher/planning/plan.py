"""What a start would make of the memory. Every figure is computed, and none is measured."""

from dataclasses import dataclass, field, replace
from operator import itemgetter

from shardline_checkpoint import gpu_memory
from shardline_checkpoint.cache import BLOCK_SIZE, CacheGroup, blocks_for
from shardline_checkpoint.cache_sizing import CacheSizer
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.host import CACHE_SHARE, available_memory
from shardline_launcher.config.fit import Fit, RankMemory


@dataclass(frozen=True, kw_only=True)
class Plan:
    fits: bool
    device: str
    available_bytes: int  # on each GPU, or on the host
    ranks: list[RankMemory]  # if it does not fit, with the smallest cache
    cache_tokens: int = 0
    max_total_tokens: int = 0
    longest_sequences: int = 0  # how many of that length run at once
    recurrent_states: int | None = None
    decode_bytes: int  # of weights, that the slowest memory must read for one token
    decode_tokens_per_second_bound: float | None
    remedies: list[str] = field(default_factory=list)


def make_plan(fit: Fit, least_total_tokens: int, bytes_per_second: float | None) -> Plan:
    if not fit.ranks:
        raise SetupError(f"transformers would run this `{fit.facts.family}`: its size is not known")
    if fit.available is None:
        raise SetupError("the size of these GPUs is not known: give --gpu-memory")
    read = max(fit.facts.decode_bytes) if fit.on_gpus else sum(fit.facts.decode_bytes)
    plan = Plan(
        fits=fit.fits,
        device=fit.placement.device,
        available_bytes=fit.available,
        ranks=fit.ranks,
        decode_bytes=read,
        decode_tokens_per_second_bound=bytes_per_second and round(bytes_per_second / read, 1),
    )
    if not fit.fits:
        return replace(plan, remedies=fit.remedies())

    limits, groups = fit.limits, fit.facts.cache_groups or ()
    sizes = (
        _sizer(fit, own, least_total_tokens).size(spare)
        for own, spare in zip(groups, _spare_bytes(fit), strict=True)
    )
    blocks, counts = min(sizes, key=itemgetter(0))
    if not blocks:
        raise SetupError("the model would fit, but too little of the memory is free for a cache")
    states = counts[-1] if groups[0][-1].recurrent else None
    longest = min(limits.max_total_tokens, blocks * BLOCK_SIZE)
    return replace(
        plan,
        ranks=[
            rank._replace(cache=sum(map(_group_bytes, own, counts)))
            for rank, own in zip(fit.ranks, groups, strict=True)
        ],
        cache_tokens=blocks * BLOCK_SIZE,
        max_total_tokens=longest,
        longest_sequences=min(blocks // blocks_for(longest), states or limits.places),
        recurrent_states=states,
    )


def _spare_bytes(fit: Fit) -> list[int]:
    taken = [rank.weights + rank.adapters + rank.working for rank in fit.ranks]
    if fit.on_gpus:
        return [(fit.available or 0) - each for each in taken]
    free = available_memory() // fit.placement.replicas - sum(taken)
    return [free // len(taken)] * len(taken)


def _sizer(fit: Fit, groups: tuple[CacheGroup, ...], least_total_tokens: int) -> CacheSizer:
    return CacheSizer(
        groups=groups,
        max_sequences=fit.limits.places,
        max_step_tokens=fit.step_tokens,
        max_sequence_tokens=fit.limits.max_total_tokens,
        least_sequence_tokens=least_total_tokens,
        max_cache_tokens=fit.limits.max_batch_total_tokens or 0,
        max_states=fit.limits.max_recurrent_states or 0,
        share=1.0 if fit.on_gpus else CACHE_SHARE,
        margin=gpu_memory.RESTART_MARGIN_BYTES * fit.on_gpus,
    )


def _group_bytes(group: CacheGroup, blocks: int) -> int:
    return (blocks + 1) * (group.state_bytes or BLOCK_SIZE * group.bytes_per_token)
