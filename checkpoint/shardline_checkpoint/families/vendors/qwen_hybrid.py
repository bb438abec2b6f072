"""Qwen3-Next, Qwen3.5 and Qwen3.6."""

from functools import partial

from shardline_checkpoint.families import common, draft_heads, mixtures
from shardline_checkpoint.families.recurrences import LINEAR, delta_net
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options


def _decoder(options: Options, mlps: common.Blocks, by_group: bool = False) -> DecoderSpec:
    options.dismiss("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype")
    options.dismiss("mlp_only_layers", "use_sliding_window")
    if not options.get("attn_output_gate", bool, True):
        options.refuse("attn_output_gate", "this family always gates its attention")
    read = partial(common.read_attention, bias=True, partial_rotary=True, gated=True)
    full, linear = read(options, head_norms=common.HEAD_NORMS), delta_net(options, by_group)
    period = options.get("full_attention_interval", int, 4)
    kinds = common.layer_kinds(
        options, (common.FULL, LINEAR), lambda i: LINEAR if (i + 1) % period else common.FULL
    )
    layers = common.pairs(options, [linear if kind == LINEAR else full for kind in kinds], mlps)
    spec = common.read_decoder(options, layers, norm_offset=1.0)
    return draft_heads.qwen(spec, options, common.pairs(options, full, mlps)[0])


def _next(options: Options) -> DecoderSpec:
    return _decoder(options, mixtures.qwen_mlps(options, shared=True), by_group=True)


def _dense(options: Options) -> DecoderSpec:
    return _decoder(options, common.read_mlp(options))


def _sparse(options: Options) -> DecoderSpec:
    options.dismiss("intermediate_size")
    return _decoder(options, mixtures.qwen_mixture(options, renormalize=True, shared=True))


_HEADS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_EXPERTS = {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_NEXT = common.shape(151_936, 2048, 5632, 48, 16, 32_768) | _HEADS | _EXPERTS
_NEXT |= {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
_DENSE = common.shape(248_320, 4096, 12_288, 32, 16, 32_768) | _HEADS | {"num_key_value_heads": 4}
_SPARSE = common.shape(248_320, 2048, 5632, 40, 16, 32_768) | _HEADS | _EXPERTS
_SPARSE |= {"num_experts": 256, "num_experts_per_tok": 8}

FAMILIES = {
    "qwen3_next": Family(_next, _NEXT),
    "qwen3_5_text": Family(_dense, _DENSE, wrappers=("qwen3_5",)),
    "qwen3_5_moe_text": Family(_sparse, _SPARSE, wrappers=("qwen3_5_moe",)),
}
