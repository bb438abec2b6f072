"""Nemotron-H and Nemotron 3, whose layers are one block each."""

from shardline_checkpoint.blocks.base import BlockSpec
from shardline_checkpoint.blocks.mlp import MlpSpec
from shardline_checkpoint.families import common, draft_heads, mixtures
from shardline_checkpoint.families.recurrences import LINEAR, mamba
from shardline_checkpoint.families.spec import DecoderSpec, Family, Names, Sublayer
from shardline_checkpoint.options import Options

_LETTERS = {LINEAR: "M", "mamba": "M", "moe": "E", common.FULL: "*", "attention": "*", "mlp": "-"}
_INERT = (
    *("num_hidden_layers", "num_logits_to_keep", "attention_bias", "sliding_window", "expand"),
    *("chunk_size", "time_step_min", "time_step_max", "time_step_floor", "mamba_proj_bias"),
    *("use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32", "rescale_prenorm_residual"),
    *(
        "norm_eps",
        "rms_norm_eps",
        "rope_theta",
        "partial_rotary_factor",
        "moe_shared_expert_overlap",
    ),
    *("num_nextn_predict_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern"),
)


def _pattern(options: Options) -> str:
    pattern = options.get("hybrid_override_pattern", str, "ME*-")
    key = "layer_types" if options.raw("layer_types") else "layers_block_type"
    if kinds := options.optional(key, list):
        pattern = "".join(_LETTERS.get(str(kind), "?") for kind in kinds)
    if not pattern or set(pattern) - set(_LETTERS.values()):
        options.refuse(
            key if kinds else "hybrid_override_pattern", "it has an unknown kind of layer"
        )
    return pattern


def _blocks(options: Options) -> dict[str, BlockSpec]:
    q, k, v, out = (f"mixer.{name}_proj" for name in "qkvo")
    return {
        "*": common.read_attention(options, rope=None, qkv=(q, k, v), out=out),
        "E": mixtures.nemotron_mixture(options),
        "-": MlpSpec(
            width=options.get("intermediate_size", int),
            activation=options.choice("mlp_hidden_act", common.ACTIVATIONS, "relu2"),
            biased=common.flag(options, "mlp_bias"),
            up=("mixer.up_proj",),
            down="mixer.down_proj",
        ),
        "M": mamba(
            *(options, "mixer", "mamba_num_heads", "n_groups"),
            key_size=options.get("ssm_state_size", int),
            value_size=options.get("mamba_head_dim", int),
            taps=options.get("conv_kernel", int),
            activation="mamba_hidden_act",
            biased=common.flag(options, "use_bias"),
            filter_bias=options.get("use_conv_bias", bool, True),
        ),
    }


def _nemotron(options: Options) -> DecoderSpec:
    options.dismiss(*_INERT)
    blocks = _blocks(options)
    spec = common.read_decoder(
        options,
        ((Sublayer("norm", blocks[letter]),) for letter in _pattern(options)),
        names=Names(embedding="embeddings", final_norm="norm_f"),
        norm_eps=options.get("layer_norm_epsilon", float, 1e-5),
    )
    kinds = options.raw("mtp_layers_block_type") or options.raw("mtp_hybrid_override_pattern")
    is_usual = kinds in (None, "*E", ["attention", "moe"], [common.FULL, "moe"])
    layers = [(Sublayer("norm", blocks[letter]),) for letter in "*E" * is_usual]
    return draft_heads.nemotron(spec, options, layers)


_DEFAULTS = common.shape(131_072, 4096, 21_504, 4, 32, 4096) | {
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_DEFAULTS |= {"mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8}
_DEFAULTS |= {"ssm_state_size": 128, "conv_kernel": 4}
_DEFAULTS |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
_DEFAULTS |= {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688}

FAMILIES = {"nemotron_h": Family(_nemotron, _DEFAULTS)}
