"""From the flags on adapters to what the router is told, with every adapter found and checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from shardline_checkpoint.adapters.saved import largest_rank
from shardline_checkpoint.adapters.sources import locate_adapter, parse_sources
from shardline_checkpoint.adapters.targets import targets_of
from shardline_checkpoint.describe import ModelFacts
from shardline_checkpoint.errors import SetupError
from shardline_proto.flags import Flags, ModelFlags
from shardline_router.config import AdapterConfig, GeneratorConfig

DEFAULT_SLOTS = 8
DEFAULT_RANK = 16


def takes_adapters(flags: ModelFlags) -> bool:
    return flags.enable_lora or bool(flags.lora_adapters)


def check_adapter_flags(flags: Flags) -> None:
    """What needs no download."""
    for name, source in parse_sources(",".join(flags.model.lora_adapters)).items():
        if Path(source).is_absolute():
            with _naming(name):
                locate_adapter(source, None)
    if (flags.limits.max_loras or flags.limits.max_lora_rank) and not takes_adapters(flags.model):
        raise SetupError("--max-loras and --max-lora-rank need --lora-adapters or --enable-lora")


def settle_adapters(flags: Flags, facts: ModelFacts, generator: GeneratorConfig) -> GeneratorConfig:
    asked, limits = flags.model, flags.limits
    if facts.spec is None:
        raise SetupError(
            f"Adapters need the native model, and transformers would run this `{facts.family}`. "
            "Merge the adapter into its base with peft's merge_and_unload, and serve that."
        )
    if facts.spec.encoder:
        raise SetupError("An encoder-decoder takes no adapters. Merge one with merge_and_unload.")
    targets, cache = targets_of(facts.spec), asked.huggingface_hub_cache
    given, ranks = {}, []
    for name, source in parse_sources(",".join(asked.lora_adapters)).items():
        with _naming(name):
            folder = locate_adapter(source, cache)
            ranks.append(largest_rank(folder, targets, limits.max_lora_rank))
        given[name] = source, folder
    if flags.server.admin_key or not given:  # others may come
        ranks += [DEFAULT_RANK] * DEFAULT_SLOTS
    slots = limits.max_loras or min(len(ranks), DEFAULT_SLOTS)
    rank = limits.max_lora_rank or max(ranks)
    adapters = AdapterConfig(targets=targets, most_rank=rank, given=given, hub_cache=cache)
    return replace(
        generator,
        model=replace(generator.model, adapters=adapters),
        limits=replace(generator.limits, max_loras=slots, max_lora_rank=rank),
    )


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"the adapter {name} cannot be served: {error}") from None
