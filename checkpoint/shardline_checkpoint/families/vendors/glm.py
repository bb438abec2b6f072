"""GLM-4.5 to 4.7."""

from shardline_checkpoint.families import common, draft_heads, mixtures
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options


def _glm(options: Options) -> DecoderSpec:
    norms = common.HEAD_NORMS if common.flag(options, "use_qk_norm") else None
    attention = common.read_attention(
        options, bias=True, partial_rotary=True, out_bias=False, head_norms=norms
    )
    layers = common.pairs(options, attention, mixtures.deepseek_mlps(options))
    return draft_heads.deepseek(common.read_decoder(options, layers), options)


_DEFAULTS = common.shape(151_552, 4096, 10_944, 46, 96, 131_072) | {
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "rms_norm_eps": 1e-5,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
}

FAMILIES = {"glm4_moe": Family(_glm, _DEFAULTS, falls_back=True)}
