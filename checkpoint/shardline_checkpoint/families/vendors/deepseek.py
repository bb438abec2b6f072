"""DeepSeek V3 and R1, and the models in their form: Kimi K2 and GLM-4.7-Flash."""

from dataclasses import replace

from shardline_checkpoint.blocks.latent_attention import LatentAttentionSpec
from shardline_checkpoint.families import common, draft_heads, mixtures
from shardline_checkpoint.families.rope import yarn_gain
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options


def _attention(options: Options) -> LatentAttentionSpec:
    options.dismiss("num_key_value_heads", "head_dim", "qk_head_dim")
    plain, turning = options.get("qk_nope_head_dim", int), options.get("qk_rope_head_dim", int)
    rope, scaling = common.read_rotary(options, turning), Options(common.rope_parameters(options))
    weight = scaling.nonzero("mscale_all_dim", float) or 0
    if (latent := options.get("kv_lora_rank", int)) % 8:
        options.refuse("kv_lora_rank", "it must be a multiple of 8")
    return LatentAttentionSpec(
        heads=options.get("num_attention_heads", int),
        query_rank=options.optional("q_lora_rank", int),
        latent_size=latent,
        plain_size=plain,
        rope_size=turning,
        value_size=options.get("v_head_dim", int),
        scale=(plain + turning) ** -0.5 * yarn_gain(scaling.get("factor", float, 1.0), weight) ** 2,
        rope=replace(rope, pairs="neighbours") if common.flag(options, "rope_interleave") else rope,
        biased=common.flag(options, "attention_bias"),
    )


def _deepseek(options: Options, mlps: common.Blocks | None = None) -> DecoderSpec:
    layers = common.pairs(options, _attention(options), mlps or mixtures.deepseek_mlps(options))
    return draft_heads.deepseek(common.read_decoder(options, layers), options)


def _glm_flash(options: Options) -> DecoderSpec:
    options.dismiss("first_k_dense_replace")
    blocks = {"dense": common.read_mlp(options), "sparse": mixtures.deepseek_mixture(options)}
    kinds = common.layer_kinds(
        options, list(blocks), lambda i: "sparse" if i else "dense", "mlp_layer_types"
    )
    return _deepseek(options, [blocks[kind] for kind in kinds])


_SHARED = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "rope_interleave": True,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
}
_DEEPSEEK = common.shape(129_280, 7168, 18_432, 61, 128, 4096) | _SHARED
_DEEPSEEK |= {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128}
_DEEPSEEK |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
_DEEPSEEK |= {
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 3,
}
_FLASH = common.shape(154_880, 2048, 10_240, 47, 20, 202_752) | _SHARED
_FLASH |= {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "rms_norm_eps": 1e-5}
_FLASH |= {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
_FLASH |= {"routed_scaling_factor": 1.8}

FAMILIES = {
    "deepseek_v3": Family(_deepseek, _DEEPSEEK, wrappers=("kimi_k25",), falls_back=True),
    "kimi_k2": Family(_deepseek, _DEEPSEEK, wrappers=("kimi_k25",)),
    "glm4_moe_lite": Family(_glm_flash, _FLASH, falls_back=True),
}
