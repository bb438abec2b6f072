"""The native families: each reads its config.json into a spec."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shardline_checkpoint.families.rope import Rope, read_rope, with_scaling
from shardline_checkpoint.families.spec import (
    ActivationName,
    DecoderSpec,
    Experts,
    LayerSpec,
    Names,
)
from shardline_checkpoint.options import Options

_ACTIVATIONS: Mapping[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _llama(options: Options) -> DecoderSpec:
    return replace(_attention_bias(options, _base(options)), mlp_bias=_flag(options, "mlp_bias"))


def _mistral(options: Options) -> DecoderSpec:
    return _slide(options, _base(options), lambda _: True)


def _mixtral(options: Options) -> DecoderSpec:
    experts = _experts(options, renormalize=True)
    spec = _mistral(options)
    names = Names(
        router="block_sparse_moe.gate",
        expert_up=("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
        expert_down="block_sparse_moe.experts.{}.w2",
    )
    return _each_layer(replace(spec, names=names), lambda _: {"experts": experts})


def _qwen2(options: Options) -> DecoderSpec:
    return replace(_qwen_windows(options, _base(options)), qkv_bias=True)


def _qwen3(options: Options) -> DecoderSpec:
    if not options.get("use_qk_norm", bool, True):
        options.refuse("use_qk_norm", "this family always normalises queries and keys")
    spec = _qwen_windows(options, _attention_bias(options, _base(options)))
    return replace(spec, names=Names(head_norms=_HEAD_NORMS))


def _qwen3_moe(options: Options) -> DecoderSpec:
    sparse = {
        "experts": _experts(options, _flag(options, "norm_topk_prob")),
        "mlp_width": options.get("moe_intermediate_size", int),
    }
    dense = options.get("mlp_only_layers", list, [])
    step = options.get("decoder_sparse_step", int, 1)
    spec = _qwen3(options)
    if _flag(options, "use_sliding_window"):  # on every layer, whatever `max_window_layers` says
        window = options.optional("sliding_window", int)
        spec = _each_layer(spec, lambda _: {"window": window})
    return _each_layer(spec, lambda i: {} if i in dense or (i + 1) % step else sparse)


def _gemma2(options: Options) -> DecoderSpec:
    spec = _gemma(options, period=2, head_norms=None)
    return replace(spec, attention_cap=options.optional("attn_logit_softcapping", float))


def _gemma3(options: Options) -> DecoderSpec:
    spec = _gemma(options, options.get("sliding_window_pattern", int, 6), _HEAD_NORMS)
    given = Options(options.get("rope_parameters", dict, {})).get(_SLIDING, dict, {})
    local = {"rope_theta": options.get("rope_local_base_freq", float, 10_000.0), **given}
    rope = read_rope(local, spec.head_size, spec.max_positions)
    return _each_layer(spec, lambda i: {"rope": rope} if spec.layers[i].window else {})


def _phi3(options: Options) -> DecoderSpec:
    names = Names(qkv=("self_attn.qkv_proj",) * 3, up=("mlp.gate_up_proj",) * 2)
    spec = _base(options, partial_rotary=True, rope_aliases={"su": "longrope", "yarn": "longrope"})
    return replace(_slide(options, spec, lambda _: True), names=names)


def _gpt2(options: Options) -> DecoderSpec:
    options.dismiss("n_ctx", "predict_special_tokens", "reorder_and_upcast_attn")
    width, heads = options.get("n_embd", int), options.get("n_head", int)
    if width % heads:
        options.refuse("n_head", f"that does not divide the width of {width}")
    scale = (width // heads) ** -0.5 if options.get("scale_attn_weights", bool, True) else 1.0
    by_depth = _flag(options, "scale_attn_by_inverse_layer_idx")
    layer = LayerSpec(
        scale=scale, window=None, rope=None, mlp_width=options.get("n_inner", int, 4 * width)
    )
    return DecoderSpec(
        names=Names(
            embedding="wte",
            positions="wpe",
            final_norm="ln_f",
            layers="h",
            attention_norm="ln_1",
            qkv=("attn.c_attn",) * 3,
            out="attn.c_proj",
            mlp_norm="ln_2",
            up=("mlp.c_fc",),
            down="mlp.c_proj",
            transposed=True,
        ),
        vocab_size=options.get("vocab_size", int),
        width=width,
        heads=heads,
        kv_heads=heads,
        head_size=width // heads,
        max_positions=options.get("n_positions", int),
        layers=tuple(
            replace(layer, scale=scale / (i + 1)) if by_depth else layer
            for i in range(options.get("n_layer", int))
        ),
        activation=options.choice("activation_function", _ACTIVATIONS, "gelu_new"),
        tied=options.get("tie_word_embeddings", bool, True),
        norm_eps=options.get("layer_norm_epsilon", float, 1e-5),
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )


def _base(
    options: Options, partial_rotary: bool = False, rope_aliases: Mapping[str, str] | None = None
) -> DecoderSpec:
    """What the descendants of Llama have in common."""
    width, heads = options.get("hidden_size", int), options.get("num_attention_heads", int)
    kv_heads = options.get("num_key_value_heads", int, heads)
    if heads % kv_heads:
        options.refuse("num_key_value_heads", f"that does not divide the {heads} attention heads")
    if not (head_size := options.get("head_dim", int, width // heads)):
        options.refuse("hidden_size", f"that is too narrow for {heads} attention heads")
    rope = _rope(options, head_size, partial_rotary, rope_aliases or {})
    layer = LayerSpec(
        scale=head_size**-0.5,
        window=None,
        rope=rope,
        mlp_width=options.get("intermediate_size", int),
    )
    return DecoderSpec(
        names=Names(),
        vocab_size=options.get("vocab_size", int),
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        max_positions=rope.reach,
        layers=(layer,) * options.get("num_hidden_layers", int),
        activation=options.choice("hidden_act", _ACTIVATIONS, "silu"),
        tied=_flag(options, "tie_word_embeddings"),
        norm_eps=options.get("rms_norm_eps", float, 1e-6),
    )


def _rope(options: Options, head_size: int, partial: bool, aliases: Mapping[str, str]) -> Rope:
    """Gather the old spellings (`rope_theta`, `rope_scaling`) and the new one into one."""
    new = options.get("rope_parameters", dict, {})
    parameters = {
        "rope_theta": options.get("rope_theta", float, 10_000.0),
        **(Options(new).get(_FULL, dict, {}) if _FULL in new or _SLIDING in new else new),
    }
    if scaling := options.optional("rope_scaling", dict):
        parameters = with_scaling(parameters, scaling)
    if trained := options.optional("original_max_position_embeddings", int):
        parameters["original_max_position_embeddings"] = trained
    if (kind := str(parameters.get("rope_type", parameters.get("type")))) in aliases:
        parameters["rope_type"] = aliases[kind]
    share = 1.0
    if partial:
        share = options.get("partial_rotary_factor", float, 1.0)
        share = Options(parameters).get("partial_rotary_factor", float, share)
        parameters.pop("partial_rotary_factor", None)
    positions = options.get("max_position_embeddings", int)
    return read_rope(parameters, int(head_size * min(share, 1)), positions)


def _gemma(options: Options, period: int, head_norms: tuple[str, str] | None) -> DecoderSpec:
    options.dismiss("sliding_window_size")
    spec = _slide(options, _attention_bias(options, _base(options)), lambda i: (i + 1) % period > 0)
    scale = options.get("query_pre_attn_scalar", float) ** -0.5
    return replace(
        _each_layer(spec, lambda _: {"scale": scale}),
        names=Names(
            head_norms=head_norms,
            mlp_norm="pre_feedforward_layernorm",
            output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
        ),
        activation=options.choice("hidden_activation", _ACTIVATIONS, "gelu_pytorch_tanh"),
        norm_offset=1.0,
        embedding_scale=spec.width**0.5,
        logit_cap=options.optional("final_logit_softcapping", float),
    )


def _qwen_windows(options: Options, spec: DecoderSpec) -> DecoderSpec:
    options.dismiss("sliding_window", "max_window_layers", "layer_types")
    if chunks := options.optional("dual_chunk_attention_config", dict):
        # Within its first chunk, dual chunk attention is the plain kind. Serve that far.
        size = Options(chunks, "dual_chunk_attention_config in config.json").get("chunk_size", int)
        spec = replace(spec, max_positions=min(spec.max_positions, size))
    if not _flag(options, "use_sliding_window"):
        return spec
    first = options.nonzero("max_window_layers", int) or 0
    return _slide(options, spec, lambda i: i >= first)


def _slide(options: Options, spec: DecoderSpec, usually: Callable[[int], bool]) -> DecoderSpec:
    """Give a window to the layers that `layer_types` names, or else to the family's usual ones."""
    window = options.optional("sliding_window", int)
    count = len(spec.layers)
    kinds = options.get(
        "layer_types", list, [_SLIDING if usually(i) else _FULL for i in range(count)]
    )
    if len(kinds) != count or any(kind not in (_FULL, _SLIDING) for kind in kinds):
        options.refuse("layer_types", f"each of the {count} layers must be {_FULL} or {_SLIDING}")
    return _each_layer(spec, lambda i: {"window": window if kinds[i] == _SLIDING else None})


def _experts(options: Options, renormalize: bool) -> Experts:
    count = options.get("num_local_experts", int, options.get("num_experts", int))
    chosen = options.get("num_experts_per_tok", int)
    if chosen > count:
        options.refuse("num_experts_per_tok", f"there are only {count} experts")
    return Experts(count=count, chosen=chosen, renormalize=renormalize)


def _attention_bias(options: Options, spec: DecoderSpec) -> DecoderSpec:
    bias = _flag(options, "attention_bias")
    return replace(spec, qkv_bias=bias, out_bias=bias)


def _each_layer(spec: DecoderSpec, changes: Callable[[int], Mapping[str, Any]]) -> DecoderSpec:
    layers = tuple(replace(layer, **changes(i)) for i, layer in enumerate(spec.layers))
    return replace(spec, layers=layers)


def _flag(options: Options, key: str) -> bool:
    return options.get(key, bool, False)


FAMILIES: Mapping[str, Callable[[Options], DecoderSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
