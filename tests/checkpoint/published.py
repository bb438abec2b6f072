"""The keys and values in popular checkpoints' config.json, less most that are only bookkeeping."""

_SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads")
_SHAPE += ("num_key_value_heads", "max_position_embeddings")


def _config(family, *shape, **others):
    """Six layers hold every pattern of windows, and keep the tests quick."""
    return {
        "model_type": family,
        **dict(zip(_SHAPE, shape, strict=True)),
        "num_hidden_layers": 6,
        "torch_dtype": "bfloat16",
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "transformers_version": "4.45.0",
        "use_cache": True,
        **others,
    }


_LLAMA = {"attention_bias": False, "mlp_bias": False, "pretraining_tp": 1, "rms_norm_eps": 1e-5}
_LLAMA_3 = _LLAMA | {"rope_theta": 500_000.0, "eos_token_id": [128_001, 128_008, 128_009]}
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_SAVED_NF4 = {
    "_load_in_4bit": True,
    "_load_in_8bit": False,
    "load_in_4bit": True,
    "load_in_8bit": False,
    "bnb_4bit_compute_dtype": "bfloat16",
    "bnb_4bit_quant_storage": "uint8",
    "bnb_4bit_quant_type": "nf4",
    "bnb_4bit_use_double_quant": True,
    "llm_int8_skip_modules": None,
    "llm_int8_threshold": 6.0,
    "quant_method": "bitsandbytes",
}
_MISTRAL = {"rope_theta": 1e6, "sliding_window": None, "rms_norm_eps": 1e-5}
_QWEN = {"rope_theta": 1e6, "use_sliding_window": False, "max_window_layers": 28}
_QWEN_3 = _QWEN | {"head_dim": 128, "attention_bias": False, "sliding_window": None}
_GEMMA = {"attention_bias": False, "hidden_activation": "gelu_pytorch_tanh"}
_GEMMA_2 = _GEMMA | {
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "cache_implementation": "hybrid",
    "hidden_act": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "torch_dtype": "float32",
}
_PHI = {
    "attention_bias": False,
    "auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
    "original_max_position_embeddings": 4096,
}
_LONG_PHI = _PHI | {
    "sliding_window": 262_144,
    "rope_scaling": {  # the 48 factors are made up
        "type": "longrope",
        "short_factor": [1.0] * 48,
        "long_factor": [1, *(1.1**i for i in range(47))],
    },
}

# fmt: off
PUBLISHED = {
    "Llama-2-70b": _config(
        "llama", 32_000, 8192, 28_672, 64, 8, 4096, **_LLAMA, rope_scaling=None,
        torch_dtype="float16",
    ),
    "TinyLlama-1.1B": _config("llama", 32_000, 2048, 5632, 32, 4, 2048, **_LLAMA),
    "Llama-3.3-70B": _config(
        "llama", 128_256, 8192, 28_672, 64, 8, 131_072, **_LLAMA_3, rope_scaling=_LLAMA_3_ROPE,
    ),
    "Llama-3.2-1B-bnb-4bit": _config(
        "llama", 128_256, 2048, 8192, 32, 8, 131_072, **_LLAMA_3, tie_word_embeddings=True,
        rope_scaling=_LLAMA_3_ROPE | {"factor": 32.0}, unsloth_fixed=True,
        unsloth_version="2026.3.3", quantization_config=_SAVED_NF4,
    ),
    "Mistral-Nemo": _config(
        "mistral", 131_072, 5120, 14_336, 32, 8, 1_024_000, **_MISTRAL, head_dim=128,
    ),
    "Mixtral-8x7B": _config(
        "mixtral", 32_000, 4096, 14_336, 32, 8, 32_768, **_MISTRAL, num_local_experts=8,
        num_experts_per_tok=2, output_router_logits=False, router_aux_loss_coef=0.02,
    ),
    "Qwen2.5-1.5B": _config(
        "qwen2", 151_936, 1536, 8960, 12, 2, 131_072, **_QWEN, sliding_window=131_072,
        use_mrope=False, tie_word_embeddings=True,
    ),
    "Qwen2.5-7B-1M": _config(
        "qwen2", 152_064, 3584, 18_944, 28, 4, 1_010_000, **_QWEN | {"rope_theta": 1e7},
        dual_chunk_attention_config={
            "chunk_size": 262_144, "local_size": 8192, "original_max_position_embeddings": 262_144,
        },
    ),
    "DeepSeek-R1-0528-Qwen3-8B": _config(
        "qwen3", 151_936, 4096, 12_288, 32, 8, 131_072, **_QWEN_3,
        rope_scaling={
            "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768,
            "attn_factor": 0.8782488562869419,
        },
    ),
    "Qwen3-235B-A22B": _config(
        "qwen3_moe", 151_936, 4096, 12_288, 64, 4, 40_960, **_QWEN_3, decoder_sparse_step=1,
        mlp_only_layers=[], moe_intermediate_size=1536, norm_topk_prob=True, num_experts=128,
        num_experts_per_tok=8,
    ),
    "gemma-2-2b": _config(
        "gemma2", 256_000, 2304, 9216, 8, 4, 8192, **_GEMMA_2, head_dim=256,
        query_pre_attn_scalar=256,
    ),
    "gemma-2-27b": _config(
        "gemma2", 256_000, 4608, 36_864, 32, 16, 8192, **_GEMMA_2, head_dim=128,
        query_pre_attn_scalar=144, sliding_window_size=4096, _attn_implementation="eager",
    ),
    "gemma-3-270m": _config(
        "gemma3_text", 262_144, 640, 2048, 4, 1, 32_768, **_GEMMA, head_dim=256,
        _sliding_window_pattern=6, layer_types=["sliding_attention"] * 5 + ["full_attention"],
        attn_logit_softcapping=None, final_logit_softcapping=None, query_pre_attn_scalar=256,
        rope_local_base_freq=10_000.0, rope_scaling=None, rope_theta=1e6, sliding_window=512,
        use_bidirectional_attention=False,
    ),
    "Phi-3-mini-4k": _config("phi3", 32_064, 3072, 8192, 32, 32, 4096, **_PHI, sliding_window=2047),
    "Phi-3.5-mini": _config("phi3", 32_064, 3072, 8192, 32, 32, 131_072, **_LONG_PHI),
    "Phi-4-mini": _config(
        "phi3", 200_064, 3072, 8192, 24, 8, 131_072, **_LONG_PHI, full_attn_mod=1,
        interpolate_factor=1, lm_head_bias=False, mlp_bias=False, partial_rotary_factor=0.75,
        tie_word_embeddings=True,
    ),
}
# fmt: on
