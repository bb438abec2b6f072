"""Options in config.json that a native family does not read.

transformers ignores an option that a family's code does not know, and so does the native model,
with a warning. Refused are those known to change some model's results, and those that the
checkpoint's own model code reads.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from shardline_checkpoint.options import Options

# Each with the value that turns it off, or None if there is none.
_READ_BY_TRANSFORMERS: Mapping[str, object] = {  # in a native family, or in every model
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "default_theta": None,
    "head_dim": None,
    "layers_block_type": None,
    "hidden_size": None,  # this and the next three are GPT-2's other names for its sizes
    "max_position_embeddings": None,
    "num_attention_heads": None,
    "num_hidden_layers": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "kv_sharing_modes": None,
    "layer_types": None,
    "per_layer_config": {},
    "partial_rotary_factor": 1,
    "sliding_window": None,
    "use_bidirectional_attention": False,
}
_READ_ELSEWHERE: Mapping[str, object] = {  # by other families, or by other servers
    "alibi": False,
    "attention_bias": False,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": {},
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "full_attn_mod": 1,
    "interleaved_sliding_window": None,
    "interpolate_factor": 1,
    "llama_4_scaling": {},
    "lm_head_bias": False,
    "logit_scale": 1,
    "logits_scaling": 1,
    "mlp_bias": False,
    "n_special": 0,
    "no_rope_layers": None,
    "parallel_attn": False,
    "pruned_heads": {},
    "qk_layernorm": False,
    "qkv_bias": False,
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rope_ratio": 1,
    "rope_scaling": None,
    "rotary_pct": 1,
    "scale_depth": None,
    "scale_emb": 1,
    "shared_expert_intermediate_size": 0,
    "tie_encoder_decoder": False,
    "transformers_weights": None,
    "use_mrope": False,
    "use_parallel_residual": False,
    "use_qk_norm": False,
}
_OFF = {**_READ_BY_TRANSFORMERS, **_READ_ELSEWHERE}


def transformers_reads(key: str) -> bool:
    return key in _READ_BY_TRANSFORMERS or key in ("hidden_act", "kv_lora_rank")


def ignore_unread(options: Options, folder: Path, positions: int | None) -> tuple[str, ...]:
    """The unread options that may be ignored. Any other is refused."""
    code = _model_code(options, folder)
    ignored = []
    for key, value in options.unread().items():
        if _is_off(key, value, positions):
            continue
        if key in _OFF:
            remedy = "Remove it if the model was not trained with it"
            if key in _READ_BY_TRANSFORMERS:
                remedy += ", or try --model-impl transformers"
            options.refuse(key, f"that changes a model's results and is not implemented. {remedy}")
        if re.search(rf"""config(\.|,\s*["']){re.escape(key)}\b""", code):
            options.refuse(
                key,
                "only the checkpoint's own code knows what that does. "
                "Run that code with --model-impl transformers --trust-remote-code",
            )
        ignored.append(key)
    return tuple(ignored)


def _is_off(key: str, value: object, positions: int | None) -> bool:
    if key == "layer_types":
        return isinstance(value, list) and all(kind == "full_attention" for kind in value)
    if key == "sliding_window":
        return isinstance(value, int) and positions is not None and value >= positions
    if key == "max_position_embeddings":
        return value == positions
    return _OFF.get(key) == value


def _model_code(options: Options, folder: Path) -> str:
    if "AutoModelForCausalLM" not in options.get("auto_map", dict, {}):
        return ""
    return "\n".join(path.read_text(errors="replace") for path in folder.glob("*.py"))
