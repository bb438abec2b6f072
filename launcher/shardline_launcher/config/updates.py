"""Checks that other weights can take the place of those that a model serves."""

from dataclasses import replace

from shardline_checkpoint.describe import ModelFacts, describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.host import available_memory
from shardline_checkpoint.hub import locate
from shardline_launcher.config.files import read_vocabulary
from shardline_launcher.config.model_settings import ModelSettings

_PROCESS_BYTES = 1 << 30  # what a CPU shard needs besides its weights and its cache


def with_weights(model: ModelSettings, source: str, revision: str | None) -> ModelSettings:
    """The router keeps its tokenizer, template and limits, so only the values may differ."""
    checkpoint = locate(source, revision, model.flags.model.huggingface_hub_cache)
    old = describe_model(model.model, 1)
    config = replace(model.model, folder=checkpoint.folder, dtype=old.dtype)
    before, after = _shape(old), _shape(describe_model(config, 1))
    if differing := [name for name in before if before[name] != after[name]]:
        raise SetupError(f"{source} differs in its {differing[0]}, which only a restart can change")
    tokens = read_vocabulary(checkpoint.folder), read_vocabulary(model.router.model.folder)
    if all(tokens) and tokens[0] != tokens[1]:
        raise SetupError(f"{source} has other tokens, which only a restart can change")
    return replace(model, checkpoint=checkpoint, model=config)


def fit_beside(model: ModelSettings, cache_tokens: int, states: int) -> bool:
    """Whether there is memory for one more replica."""
    if model.placement.device == "cuda":  # the cache has taken all that it may
        return model.flags.shards.cuda_memory_fraction <= 0.5
    cpu_backend = model.placement.runs_cpu_backend(model.flags.shards)
    facts = describe_model(model.model, model.placement.world_size, cpu_backend)
    if facts.weight_bytes is None or facts.cache_bytes_per_token is None:
        return False
    held = sum(facts.weight_bytes) + cache_tokens * sum(facts.cache_bytes_per_token)
    held += states * sum(groups[-1].state_bytes for groups in facts.cache_groups or ())
    return held + model.placement.world_size * _PROCESS_BYTES <= available_memory()


def _shape(facts: ModelFacts) -> dict[str, object]:
    return {
        "vocabulary": facts.vocab_size,
        "architecture": replace(facts.spec, ignored_options=()) if facts.spec else facts.family,
        "context length": facts.max_positions,
        "quantisation": facts.quantize,
    }
