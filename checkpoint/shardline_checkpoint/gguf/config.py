"""A GGUF file's metadata, as config.json would spell it.

What a file does not record is as llama.cpp assumes it, since that is what its publisher tried.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from shardline_checkpoint.gguf.model import ORIGINAL, ROPE_FACTORS, GgufModel

T = TypeVar("T")
Config = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"


class _Keys:
    """The metadata under the architecture's name."""

    def __init__(self, model: GgufModel) -> None:
        self.model, self._options, self._prefix = model, model.metadata, f"{model.prefix}."

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        return self._options.get(self._prefix + key, kind, default)

    def nonzero(self, key: str, kind: type[T]) -> T | None:
        return self._options.nonzero(self._prefix + key, kind)

    def raw(self, key: str) -> Any:
        return self._options.raw(self._prefix + key)

    def require(self, key: str, allowed: tuple[object, ...], reason: str) -> None:
        if self.raw(key) not in (None, *allowed):
            self._options.refuse(self._prefix + key, f"{reason}. {ORIGINAL}")

    def has(self, tensor: str) -> bool:
        return tensor in self.model.tensors


def model_config(model: GgufModel) -> Config:
    keys = _Keys(model)
    keys.require("pooling_type", (0,), "embedding and reranking models do not load from GGUF")
    keys.require("attention.causal", (True,), "attention must be causal")
    keys.require("attention.value_length", (model.head_size,), "values must be as long as keys")
    types = {stored.type for stored in model.tensors.values()}
    return {
        "model_type": model.architecture.family,
        "dtype": "bfloat16" if "BF16" in types else "float16",
        "vocab_size": model.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": not keys.has("output.weight"),
        **_READERS[model.prefix](keys),
        "quantization_config": _quantization(model),
    }


def _quantization(model: GgufModel) -> Config:
    matrices = [
        (name, renamed.removesuffix(".weight"), stored.type)
        for _, name, renamed, stored in model.weights()
        if len(stored.shape) > 1
    ]
    matrices.sort(key=lambda matrix: matrix[0] != "token_embd.weight")
    return {
        "quant_method": "gguf",
        "header_sha256": model.digest,
        "types": {matrix: kind for _, matrix, kind in matrices},
        "interleaved": {
            matrix: model.head_size
            for name, matrix, _ in matrices
            if model.architecture.interleaves(name)
        },
    }


def _base(keys: _Keys) -> Config:
    heads, size = keys.get("attention.head_count", int), keys.model.head_size
    turning = keys.get("rope.dimension_count", int, size)
    return {
        "hidden_size": keys.get("embedding_length", int),
        "intermediate_size": keys.get("feed_forward_length", int),
        "num_hidden_layers": keys.get("block_count", int),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", int, heads),
        "head_dim": size,
        "max_position_embeddings": keys.get("context_length", int),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "rope_theta": keys.get("rope.freq_base", float, 10_000.0),
        "rope_scaling": _rope_scaling(keys),
        "partial_rotary_factor": turning / size,
        "sliding_window": None,
    }


def _rope_scaling(keys: _Keys) -> Config | None:
    kinds = ("none", "linear", "yarn", "longrope")
    keys.require("rope.scaling.type", kinds, f"the kinds are {', '.join(kinds)}")
    kind = keys.get("rope.scaling.type", str, "linear")
    factor = keys.nonzero("rope.scaling.factor", float) or keys.nonzero("rope.scale_linear", float)
    scaled = kind in ("linear", "yarn") and factor not in (None, 1)
    context = keys.get("context_length", int)
    trained = keys.nonzero("rope.scaling.original_context_length", int) or context
    gain = keys.get("rope.scaling.attn_factor", float, 1.0)
    # Llama 3's scaling is saved as its result: a divisor for each pair, at any length.
    always, short, long = map(keys.model.factors, ROPE_FACTORS)
    if always or short or long:
        keys.require("rope.scaling.factor", (0, 1), "the file has a factor for each pair too")
        return {
            "rope_type": "longrope",
            "short_factor": always or short,
            "long_factor": always or long,
            "original_max_position_embeddings": trained,
            "attention_factor": gain,
        }
    if scaled and kind == "yarn":
        keys.require("rope.scaling.yarn_ext_factor", (-1, 1), "only plain YaRN is implemented")
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": trained,
            "attn_factor": gain * keys.get("rope.scaling.yarn_attn_factor", float, 1.0),
            "beta_fast": keys.nonzero("rope.scaling.yarn_beta_fast", float),
            "beta_slow": keys.nonzero("rope.scaling.yarn_beta_slow", float),
        }
    keys.require("rope.scaling.attn_factor", (1,), "that needs YaRN or a factor for each pair")
    return {"rope_type": "linear", "factor": factor} if scaled else None


def _llama(keys: _Keys) -> Config:
    """Also Mistral, whose window is not recorded, and Mixtral."""
    if keys.nonzero("expert_count", int):
        return _base(keys) | _experts(keys) | {"model_type": "mixtral"}
    return _biased(keys) | {"mlp_bias": keys.has("blk.0.ffn_up.bias")}


def _biased(keys: _Keys) -> Config:
    return _base(keys) | {"attention_bias": keys.has("blk.0.attn_q.bias")}


def _experts(keys: _Keys) -> Config:
    keys.require("expert_gating_func", (0, 1), "experts must be chosen by a softmax")
    return {
        "num_experts": keys.get("expert_count", int),
        "num_experts_per_tok": keys.get("expert_used_count", int),
    }


def _qwen3_moe(keys: _Keys) -> Config:
    return {
        **_biased(keys),
        **_experts(keys),
        "moe_intermediate_size": keys.get("expert_feed_forward_length", int),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, True),
    }


def _gemma(keys: _Keys, period: int, layers_of_27b: int) -> Config:
    """The scale of attention is not recorded. Only the 27B models' is not that of a head."""
    config = _biased(keys)
    layers, share = (
        config["num_hidden_layers"],
        config["hidden_size"] // config["num_attention_heads"],
    )
    slides = keys.raw("attention.sliding_window_pattern")
    if not isinstance(slides, list):
        period = keys.get("attention.sliding_window_pattern", int, period)
        slides = [(i + 1) % period for i in range(layers)]
    return config | {
        "query_pre_attn_scalar": share if layers == layers_of_27b else config["head_dim"],
        "layer_types": [_SLIDING if each else _FULL for each in slides],
        "final_logit_softcapping": keys.nonzero("final_logit_softcapping", float),
    }


def _gemma2(keys: _Keys) -> Config:
    return _gemma(keys, period=2, layers_of_27b=46) | {
        "sliding_window": keys.get("attention.sliding_window", int, 4096),
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0),
    }


def _gemma3(keys: _Keys) -> Config:
    return _gemma(keys, period=6, layers_of_27b=62) | {
        "sliding_window": keys.nonzero("attention.sliding_window", int),
        "rope_local_base_freq": keys.get("rope.freq_base_swa", float, 10_000.0),
    }


def _phi3(keys: _Keys) -> Config:
    config = _base(keys)
    return config | {
        "sliding_window": keys.nonzero("attention.sliding_window", int),
        "original_max_position_embeddings": keys.get(
            "rope.scaling.original_context_length", int, config["max_position_embeddings"]
        ),
    }


def _gpt2(keys: _Keys) -> Config:
    return {
        "n_embd": keys.get("embedding_length", int),
        "n_inner": keys.get("feed_forward_length", int),
        "n_layer": keys.get("block_count", int),
        "n_head": keys.get("attention.head_count", int),
        "n_positions": keys.get("context_length", int),
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
    }


_READERS: dict[str, Callable[[_Keys], Config]] = {
    "llama": _llama,
    "qwen2": _base,
    "qwen3": _biased,
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
