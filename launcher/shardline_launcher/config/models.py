"""From one model's flags to what its processes are told, with every check that needs no weights."""

import logging
from dataclasses import replace
from pathlib import Path

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.encoders import EncoderLayout, read_layout
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.host import total_memory
from shardline_checkpoint.hub import Checkpoint, locate
from shardline_checkpoint.sampling_defaults import read_sampling_defaults
from shardline_launcher.config import hardware
from shardline_launcher.config.adapters import check_adapter_flags, settle_adapters, takes_adapters
from shardline_launcher.config.chat_template import read_template
from shardline_launcher.config.draft import DEFAULT_GUESSES, settle_draft
from shardline_launcher.config.fit import Fit, check_fit
from shardline_launcher.config.limits import (
    check_limits,
    least_cache_tokens,
    least_total_tokens,
    resolve_limits,
    row_limits,
)
from shardline_launcher.config.model_settings import ModelSettings
from shardline_launcher.config.parsing import fill, given
from shardline_launcher.config.programs import settle_onnx
from shardline_proto.flags import Flags, ModelFlags
from shardline_router import signature
from shardline_router.config import EncoderConfig, EngineConfig, GeneratorConfig, ServedModel

log = logging.getLogger(__name__)

# Flags that only a generator can honour. The first kind would change an encoder's results.
_REFUSED_FOR_ENCODERS = (
    "--quantize",
    "--quantize-head",
    "--rope-scaling",
    "--rope-factor",
    "--lora-adapters",
    "--enable-lora",
    "--exact",
    "--draft-model-id",
    "--draft-head",
)
_IDLE_FOR_ENCODERS = (
    *("--model-impl", "--tokenizer-config-path", "--collectives", "--cuda-graphs"),
    *("--steps-in-flight", "--prefix-caching", "--speculate", "--max-total-tokens"),
    *("--ignore-generation-config", "--chat-template", "--max-stream-delay-ms"),
    *("--fp8-activations", "--int8-activations"),
    *("--max-batch-total-tokens", "--waiting-served-ratio", "--max-waiting-tokens"),
)


def short_name(flags: ModelFlags) -> str:
    """KServe's name for a model that no config file names."""
    name = flags.served_model_name or flags.model_id
    return Path(name).absolute().name.removesuffix(".onnx") or name


def check_flags(flags: Flags) -> None:
    """What needs no download."""
    for name, remedy in given(flags.refused).items():
        raise SetupError(f"{name} is not supported. {remedy}.")
    for name, reason in given(flags.harmless).items():
        log.warning("%s has no effect. %s.", name, reason)
    check_limits(flags.limits)
    check_adapter_flags(flags)
    if flags.model.draft_revision and not flags.model.draft_model_id:
        raise SetupError("--draft-revision needs --draft-model-id")
    if flags.model.draft_head and flags.model.draft_model_id:
        raise SetupError("Give only one of --draft-head and --draft-model-id")
    if (path := flags.model.tokenizer_config_path) and not path.is_file():
        raise SetupError(f"--tokenizer-config-path {path} is not a file")


def settle_model(
    flags: Flags, placement: hardware.Placement, name: str | None, found: Checkpoint | None = None
) -> ModelSettings:
    """`name` is its key in a config file. The checkpoint says what kind of model it is."""
    asked = flags.model
    if asked.trust_remote_code:
        log.warning("--trust-remote-code lets %s run its own Python code here", asked.model_id)
    template = read_template(asked.chat_template)
    checkpoint = found or locate(asked.model_id, asked.revision, asked.huggingface_hub_cache)
    if checkpoint.graph:
        return settle_onnx(flags, placement, name, checkpoint, checkpoint.graph)
    for flag in given(asked).keys() & {"--onnx-provider", "--onnx-batch-axis"}:
        log.warning("%s has no effect on %s, which is not ONNX.", flag, asked.model_id)
    dtype = None if asked.dtype == "auto" else asked.dtype
    model = fill(
        ModelConfig,
        asked,
        dtype=dtype,
        folder=checkpoint.folder,
        impl=asked.model_impl,
        takes_adapters=takes_adapters(asked),
        takes_images=flags.limits.max_images > 0,
    )
    layout = read_layout(checkpoint.folder)
    ranks = placement.world_size, placement.runs_cpu_backend(flags.shards)
    facts = layout or describe_model(model, *ranks)
    served = fill(
        ServedModel,
        asked,
        id=asked.model_id,
        name=asked.served_model_name or name or asked.model_id,
        folder=checkpoint.folder,
        chat_template=template,
        sha=checkpoint.sha,
        pipeline_tag=checkpoint.pipeline_tag,
        vocab_size=facts.vocab_size,
        quantize=None if isinstance(facts, EncoderLayout) else facts.quantize,
    )
    if layout:
        alone = replace(placement, world_size=1)
        return ModelSettings(flags, alone, checkpoint, model, _encoder(flags, served, layout))
    assert not isinstance(facts, EncoderLayout)
    if facts.spec and (ignored := facts.spec.ignored_options):
        log.warning(
            "Ignoring %s in config.json, as transformers does for `%s`",
            *(", ".join(f"`{key}`" for key in ignored), facts.family),
        )
    if not asked.ignore_generation_config:
        served = replace(served, sampling_defaults=read_sampling_defaults(checkpoint.folder))
    if spec := facts.spec:
        served = replace(
            served, vision=spec.vision, start_id=spec.start_id if spec.encoder else None
        )
    draft = None
    if asked.draft_model_id:
        draft, config = settle_draft(asked, model, facts, *ranks)
        model = replace(model, draft=config)
    generator = _generator(flags, served, facts.max_positions)
    if model.takes_adapters:
        generator = settle_adapters(flags, facts, generator)
    tokens = least_cache_tokens(flags.limits, generator.limits)
    check_fit(Fit(model, placement, generator.engine, generator.limits, tokens, total_memory()))
    return ModelSettings(flags, placement, checkpoint, model, generator, draft=draft)


def _generator(flags: Flags, served: ServedModel, context: int | None) -> GeneratorConfig:
    engine = fill(EngineConfig, flags.shards, least_total_tokens=least_total_tokens(flags.limits))
    if flags.model.draft_model_id or flags.model.draft_head:
        engine = replace(engine, speculate=engine.speculate or DEFAULT_GUESSES)
    if served.start_id is not None:  # every token of such a prompt depends on all the others
        engine = replace(engine, prefix_caching=False)
    limits = resolve_limits(flags.limits, context, takes_images=served.vision is not None)
    return GeneratorConfig(model=served, limits=limits, engine=engine, shard_addresses=())


def _encoder(flags: Flags, served: ServedModel, layout: EncoderLayout) -> EncoderConfig:
    what = f"{served.id}, which is for {layout.task}"
    if (flags.shards.num_shard or 1) > 1 or flags.shards.sharded:
        raise SetupError(f"{what}, runs on one shard. Use --num-replicas for more devices.")
    for name in given(flags.model) | given(flags.shards) | given(flags.limits):
        if name in _REFUSED_FOR_ENCODERS:
            raise SetupError(f"{name} is not supported for {what}")
        if name in _IDLE_FOR_ENCODERS:
            log.warning("%s has no effect on %s.", name, what)
    limits, longest = row_limits(flags.limits, layout.max_tokens, layout.max_positions)
    signatures = {
        "embedding": signature.embedding(layout.width),
        "reranking": signature.RERANKING,
        "classification": signature.classification(layout.width),
    }
    return fill(
        EncoderConfig,
        flags.shards,
        model=served,
        limits=limits,
        signature=signatures[layout.task],
        platform=layout.task,
        labels=layout.labels,
        max_input_tokens=longest,
        prompt=layout.prompt,
        lower_case=layout.lower_case,
        sigmoid=layout.sigmoid,
        shard_addresses=(),
    )
