"""From the flags to what each process is told, with every check that needs no weights."""

import logging
from dataclasses import dataclass

from shardline_launcher import hardware
from shardline_launcher.checkpoint import Checkpoint, locate
from shardline_launcher.fit import check_fit
from shardline_launcher.flags import Flags, ModelFlags, ServerFlags
from shardline_launcher.jobs import ShardJob
from shardline_launcher.limits import check_limits, least_total_tokens, resolve_limits
from shardline_launcher.parsing import given
from shardline_launcher.secret_files import read_keys
from shardline_router.config import ApiConfig, EngineConfig, Limits, RouterConfig, ServedModel
from shardline_shards.config import ModelConfig, ShardConfig
from shardline_shards.errors import SetupError
from shardline_shards.models.describe import ModelFacts, describe_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    flags: Flags
    placement: hardware.Placement
    checkpoint: Checkpoint
    model: ModelConfig
    facts: ModelFacts
    limits: Limits
    api: ApiConfig
    shard_job: type[ShardJob] = ShardJob  # benchmarks of the router simulate the shards

    def router(self, addresses: tuple[tuple[str, ...], ...]) -> RouterConfig:
        model, shards = self.flags.model, self.flags.shards
        return RouterConfig(
            model=ServedModel(
                id=model.model_id,
                name=model.served_model_name or model.model_id,
                folder=self.checkpoint.folder,
                sha=self.checkpoint.sha,
                pipeline_tag=self.checkpoint.pipeline_tag,
                vocab_size=self.facts.vocab_size,
                quantize=self.facts.quantize,
                tokenizer_config_path=model.tokenizer_config_path,
                trust_remote_code=model.trust_remote_code,
            ),
            limits=self.limits,
            api=self.api,
            engine=EngineConfig(
                prefix_caching=shards.prefix_caching,
                speculate=shards.speculate,
                steps_in_flight=shards.steps_in_flight,
                step_timeout=shards.step_timeout,
                max_restarts=shards.max_restarts,
                least_total_tokens=least_total_tokens(self.flags.limits),
            ),
            shard_addresses=addresses,
            graceful_termination_timeout=self.flags.server.graceful_termination_timeout,
            otlp_endpoint=self.flags.server.otlp_endpoint,
            otlp_service_name=self.flags.server.otlp_service_name,
        )

    def shard(self, rank: int, address: str, rendezvous: str) -> ShardConfig:
        shards = self.flags.shards
        return ShardConfig(
            model=self.model,
            rank=rank,
            world_size=self.placement.world_size,
            address=address,
            rendezvous=rendezvous,
            device=self.placement.device,
            backend=shards.backend,
            collectives=shards.collectives,
            threads=shards.threads,
            step_timeout=shards.step_timeout,
            cuda_graphs=shards.cuda_graphs,
            cuda_memory_fraction=shards.cuda_memory_fraction,
            replicas=self.placement.replicas,
        )


def settle(flags: Flags, placement: hardware.Placement) -> Settings:
    """Raises SetupError. The checks that need no download come first."""
    for name, remedy in given(flags.refused).items():
        raise SetupError(f"{name} is not supported. {remedy}.")
    for name, reason in given(flags.harmless).items():
        log.warning("%s has no effect. %s.", name, reason)
    check_limits(flags.limits)
    api = _api(flags.server)
    checkpoint, model = _model(flags.model)
    facts = describe_model(model, placement.world_size)
    limits = resolve_limits(flags.limits, facts.max_positions)
    tokens = flags.limits.max_batch_total_tokens or least_total_tokens(flags.limits)
    check_fit(model, placement, tokens, flags.shards.cuda_memory_fraction, hardware.host_memory())
    return Settings(flags, placement, checkpoint, model, facts, limits, api)


def _model(flags: ModelFlags) -> tuple[Checkpoint, ModelConfig]:
    if flags.tokenizer_config_path and not flags.tokenizer_config_path.is_file():
        raise SetupError(f"--tokenizer-config-path {flags.tokenizer_config_path} is not a file")
    if flags.trust_remote_code:
        log.warning("--trust-remote-code lets %s run its own Python code here", flags.model_id)
    checkpoint = locate(flags.model_id, flags.revision, flags.huggingface_hub_cache)
    return checkpoint, ModelConfig(
        folder=checkpoint.folder,
        dtype=flags.dtype,
        quantize=flags.quantize,
        impl=flags.model_impl,
        rope_scaling=flags.rope_scaling,
        rope_factor=flags.rope_factor,
        trust_remote_code=flags.trust_remote_code,
    )


def _api(flags: ServerFlags) -> ApiConfig:
    return ApiConfig(
        max_best_of=flags.max_best_of,
        max_stop_sequences=flags.max_stop_sequences,
        max_top_n_tokens=flags.max_top_n_tokens,
        max_client_batch_size=flags.max_client_batch_size,
        validation_workers=flags.validation_workers,
        payload_limit=flags.payload_limit,
        disable_grammar_support=flags.disable_grammar_support,
        cors_allow_origin=flags.cors_allow_origin,
        api_keys=flags.api_key + read_keys("--api-key-file", flags.api_key_file),
        send_timeout=flags.send_timeout,
        receive_timeout=flags.receive_timeout,
        max_connections=flags.max_connections,
        compute_type=flags.compute_type,
    )
