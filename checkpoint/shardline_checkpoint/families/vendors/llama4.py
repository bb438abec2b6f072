"""Llama 4."""

from dataclasses import replace

from shardline_checkpoint.blocks.attention import AttentionSpec, Temperature
from shardline_checkpoint.blocks.base import BlockSpec
from shardline_checkpoint.blocks.mixture import Fused
from shardline_checkpoint.families import common, mixtures
from shardline_checkpoint.families.spec import DecoderSpec, Family
from shardline_checkpoint.options import Options

_CHUNKED = "chunked_attention"


def _attentions(options: Options) -> list[AttentionSpec]:
    plain, turns = common.read_attention(options, bias=True), common.rope_layers(options)
    assert plain.rope
    turning = replace(plain, rope=replace(plain.rope, pairs="neighbours"))
    if common.flag(options, "use_qk_norm"):  # after the rotation, so it undoes any amplitude
        rope = replace(plain.rope, pairs="neighbours", amplitude=1.0)
        turning = replace(plain, rope=rope, head_norms=("", ""))
    warming = Temperature(
        options.get("attn_scale", float, 0.1), options.get("floor_scale", int, 8192), 1
    )
    warms = options.raw("attn_temperature_tuning", True)  # the first releases had a 4 here
    still = replace(plain, rope=None, temperature=warming if warms else None)
    chunk = options.optional("attention_chunk_size", int)
    kinds = common.layer_kinds(
        options, (common.FULL, _CHUNKED), lambda i: _CHUNKED if turns[i] and chunk else common.FULL
    )
    return [
        replace(
            turning if turn else still,
            window=chunk if kind == _CHUNKED else None,
            chunked=kind == _CHUNKED,
        )
        for turn, kind in zip(turns, kinds, strict=True)
    ]


def _mlps(options: Options) -> list[BlockSpec]:
    expert, module = common.read_mlp(options), "feed_forward"
    sparse = mixtures.mixture(
        mixtures.read_routing(options, renormalize=False, sigmoid=True),
        expert,
        f"{module}.experts",
        fused=(
            Fused(f"{module}.experts.gate_up_proj", f"{module}.experts.down_proj", transposed=True),
        ),
        router=f"{module}.router",
        scales_inputs=True,
        shared=expert.under(f"{module}.shared_expert"),
    )
    dense = common.read_mlp(options, "intermediate_size_mlp").under(module)
    step, count = options.get("interleave_moe_layer_step", int, 1), common.depth(options)
    mixed = options.get("moe_layers", list, list(range(step - 1, count, step)))
    return [sparse if i in mixed else dense for i in range(count)]


def _llama4(options: Options) -> DecoderSpec:
    options.dismiss("for_llm_compressor")
    return common.read_decoder(options, common.pairs(options, _attentions(options), _mlps(options)))


_DEFAULTS = common.shape(202_048, 5120, 8192, 48, 40, 131_072) | {
    "intermediate_size_mlp": 16_384,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "use_qk_norm": True,
    "attention_chunk_size": 8192,
    "num_experts": 16,
    "num_experts_per_tok": 1,
}

FAMILIES = {"llama4_text": Family(_llama4, _DEFAULTS, wrappers=("llama4",))}
