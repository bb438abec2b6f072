"""gpt-oss."""

from dataclasses import replace

from shardline_checkpoint.activations import ClampedSwiglu
from shardline_checkpoint.blocks.mixture import Fused
from shardline_checkpoint.families import common, mixtures
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _gpt_oss(options: Options) -> DecoderSpec:
    options.dismiss("experts_per_token", "initial_context_length")
    if not (options.raw("rope_parameters") or options.raw("rope_scaling")):
        options.assume("rope_scaling", _YARN)
    attention = common.read_attention(options, bias=True, sinks="self_attn.sinks")
    attentions = common.with_windows(options, attention, lambda i: i % 2 == 0)
    alpha, limit = (
        options.get("swiglu_alpha", float, 1.702),
        options.get("swiglu_limit", float, 7.0),
    )
    expert = replace(common.read_mlp(options, biased=True), activation=ClampedSwiglu(alpha, limit))
    sparse = mixtures.mixture(
        mixtures.read_routing(options, renormalize=True),
        expert,
        router="mlp.router",
        router_bias=True,
        fused=(
            Fused(
                "mlp.experts.gate_up_proj",
                "mlp.experts.down_proj",
                transposed=True,
                interleaved=True,
            ),
        ),
    )
    return common.read_decoder(options, common.pairs(options, attentions, sparse))


_DEFAULTS = common.shape(201_088, 2880, 2880, 36, 64, 131_072) | {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}

FAMILIES = {"gpt_oss": Family(_gpt_oss, _DEFAULTS, needs_bfloat16=True)}
