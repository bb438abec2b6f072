"""transformers' defaults for each native family. Published configs leave such values out."""

from collections.abc import Mapping


def _shape(
    vocabulary: int, width: int, mlp_width: int, layers: int, heads: int, positions: int
) -> dict[str, object]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": positions,
    }


_MISTRAL = _shape(32_000, 4096, 14_336, 32, 32, 131_072) | {"num_key_value_heads": 8}
_QWEN = _shape(151_936, 4096, 22_016, 32, 32, 32_768) | {
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA = _shape(256_000, 2304, 9216, 26, 8, 8192) | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}

DEFAULTS: Mapping[str, Mapping[str, object]] = {
    "llama": _shape(32_000, 4096, 11_008, 32, 32, 2048),
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _shape(151_936, 2048, 6144, 24, 32, 32_768)
    | {
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    "gemma2": _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3_text": _GEMMA
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1e6},
    "phi3": _shape(32_064, 3072, 8192, 32, 32, 4096)
    | {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    "gpt2": {"vocab_size": 50_257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12},
}
