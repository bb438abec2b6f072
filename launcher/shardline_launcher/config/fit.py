"""Whether a model fits in memory, from its small files alone, and what else would."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from shardline_checkpoint import gpu_memory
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
SMALL_PREFILL, SMALL_BATCH = 512, 16
# Bytes for each logit: with every sampling option, top_k's sort included, and to score a prompt.
_TO_SAMPLE, _TO_SCORE = 84, 12


class RankMemory(NamedTuple):
    """Bytes."""

    weights: int
    adapters: int
    working: int  # on a GPU. A CPU's steps are cut by time, and are small beside the host
    cache: int


@dataclass(frozen=True)
class Fit:
    model: ModelConfig
    placement: Placement
    flags: ShardFlags
    limits: Limits
    tokens: int  # the smallest cache that the limits allow
    host_memory: int

    @property
    def on_gpus(self) -> bool:
        return self.placement.device == "cuda"

    @cached_property
    def facts(self) -> ModelFacts:
        return describe_model(self.model, self.placement.world_size, self._cpu_backend)

    @property
    def step_tokens(self) -> int:
        each = 1 + self.flags.speculate
        return self.limits.max_batch_prefill_tokens + self.limits.places * each

    @property
    def available(self) -> int | None:
        """On each GPU, or else on the host. None if that is not known."""
        if not self.on_gpus:
            return self.host_memory
        used = len(self._ranks) * self.placement.replicas
        memories = [gpu.memory or 0 for gpu in self.placement.gpus[:used]]
        return int(min(memories) * self.flags.cuda_memory_fraction) or None

    @cached_property
    def ranks(self) -> list[RankMemory]:
        """With the smallest cache. Empty for a model that transformers runs."""
        facts, limits = self.facts, self.limits
        if facts.weight_bytes is None or facts.cache_groups is None:
            return []
        sizes = CacheSizes((), limits.places, limits.max_batch_prefill_tokens)
        size, states = blocks_for(self.tokens), 1 + (limits.max_recurrent_states or 1)
        caches = [
            BLOCK_SIZE * sum(sizes.needed(g.window, size) * g.bytes_per_token for g in groups)
            + groups[-1].state_bytes * states
            for groups in facts.cache_groups
        ]
        return [
            RankMemory(facts.weight_bytes[r], self._adapters(r), self._working(r), caches[r])
            for r in self._ranks
        ]

    @property
    def needed(self) -> int:
        totals = [sum(rank) for rank in self.ranks]
        if not self.on_gpus:
            return sum(totals) * self.placement.replicas
        margin = 0 if self.limits.max_batch_total_tokens else gpu_memory.RESTART_MARGIN_BYTES
        return max(totals) + margin if totals else 0

    @property
    def fits(self) -> bool:
        return self.available is None or self.needed <= self.available

    def remedies(self) -> list[str]:
        """The flags of the nearest set-ups that fit: one change of each kind, or else two."""
        kinds = self._smaller_steps(), self._more_shards(), self._quantized(), self._smaller_cache()
        found = [flags for kind in kinds if (flags := _first_that_fits(kind))]
        both = (
            (f"{shards} {quantize}", fit)
            for shards, sharded in self._more_shards()
            for quantize, fit in sharded._quantized()
        )
        return found or [*filter(None, [_first_that_fits(both)])]

    def complaint(self) -> str:
        remedies, available = " or with ".join(self.remedies()), self.available or 0
        return (
            f"the model and a cache of {self.tokens} tokens need {self.needed / 2**30:.1f} GiB "
            f"{'on each GPU' if self.on_gpus else 'on this host'}, and there are "
            f"{available / 2**30:.1f} GiB{'' if self.on_gpus else ', not counting swap'}."
            f"{remedies and f' It would fit with {remedies}.'}"
        )

    @property
    def _cpu_backend(self) -> bool:
        return self.placement.runs_cpu_backend(self.flags)

    @property
    def _item_bytes(self) -> int:
        return 4 if self.facts.dtype == "float32" else 2

    @property
    def _ranks(self) -> range:
        return self.placement.ranks_here or range(self.placement.world_size)

    def _adapters(self, rank: int) -> int:
        facts, limits = self.facts, self.limits
        if not (facts.spec and limits.max_loras and limits.max_lora_rank):
            return 0
        ranks, group_size = self.placement.world_size, facts.format.group_size
        layout = Layout(facts.spec, rank, ranks, group_size, self._cpu_backend)
        return limits.max_loras * slot_values(layout, limits.max_lora_rank) * self._item_bytes

    def _working(self, rank: int) -> int:
        """The largest step, and what warm-up sets aside."""
        if not self.on_gpus:
            return 0
        rows = self.limits.places * (1 + self.flags.speculate), self.step_tokens
        sampled, scored = (min(n * self.facts.vocab_size, gpu_memory.MAX_LOGITS) for n in rows)
        return (
            self.step_tokens * self.facts.activation_bytes[rank]
            + max(sampled * _TO_SAMPLE, scored * _TO_SCORE)
            + gpu_memory.ATTENTION_SCRATCH_BYTES
            + self._graphs(rank)
            + gpu_memory.CONTEXT_BYTES
            + gpu_memory.HEADROOM_BYTES
        )

    def _graphs(self, rank: int) -> int:
        """Their own pool: the largest one's work, and two results of each size."""
        sizes = gpu_memory.GRAPH_SIZES if self.flags.cuda_graphs is None else self.flags.cuda_graphs
        if not (sizes and self.facts.spec):
            return 0
        results = 2 * sum(sizes) * self.facts.spec.width * self._item_bytes
        largest = max(sizes) * self.facts.activation_bytes[rank]
        return largest + gpu_memory.ATTENTION_SCRATCH_BYTES + results

    def _smaller_steps(self) -> Iterator[tuple[str, "Fit"]]:
        prefill = min(self.limits.max_batch_prefill_tokens, SMALL_PREFILL)
        batch = min(self.limits.places, SMALL_BATCH)
        limits = replace(self.limits, max_batch_prefill_tokens=prefill, max_batch_size=batch)
        flags = f"--max-batch-prefill-tokens {prefill} --max-batch-size {batch}"
        yield flags, replace(self, limits=limits)

    def _more_shards(self) -> Iterator[tuple[str, "Fit"]]:
        for count in () if self.placement.ranks_here else SHARD_COUNTS:
            if count > self.placement.world_size:
                placement = replace(self.placement, world_size=count)
                yield f"--num-shard {count}", replace(self, placement=placement)

    def _quantized(self) -> Iterator[tuple[str, "Fit"]]:
        for kind in QUANTIZATIONS:
            yield f"--quantize {kind}", replace(self, model=replace(self.model, quantize=kind))

    def _smaller_cache(self) -> Iterator[tuple[str, "Fit"]]:
        model = replace(self.model, kv_cache_dtype="fp8_e4m3fn")
        yield "--kv-cache-dtype fp8_e4m3fn", replace(self, model=model)


def _first_that_fits(candidates: Iterator[tuple[str, Fit]]) -> str | None:
    for flags, fit in candidates:
        with suppress(SetupError):  # the model cannot be cut or quantised so
            if fit.fits:
                return flags
    return None


def check_fit(fit: Fit) -> None:
    """Warm-up has the last word."""
    if not (fit.flags.skip_memory_check or fit.fits):
        raise SetupError(f"{fit.complaint()} To try anyway, give --skip-memory-check.")
