"""How llama.cpp's converter changes each native family's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardline_checkpoint.families.spec import Names

_TOP = {
    "token_embd.weight": "embed_tokens.weight",
    "output_norm.weight": "norm.weight",
    "output.weight": "lm_head.weight",
}
_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_GEMMA = _LAYER | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_MIXTRAL = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
}
_QWEN_EXPERTS = {
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_PHI = _LAYER | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GPT2_TOP = {
    "token_embd.weight": "wte.weight",
    "position_embd.weight": "wpe.weight",
    "output_norm.weight": "ln_f.weight",
    "output_norm.bias": "ln_f.bias",
    "output.weight": "lm_head.weight",
}
_GPT2 = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}


@dataclass(frozen=True)
class Architecture:
    family: str
    layer: Mapping[str, str]  # GGUF's names within a layer, and the family's
    top: Mapping[str, str]
    layers: str = Names().layers
    # The rows of these are reordered, so that the two values that turn together are neighbours.
    interleaved: tuple[str, ...] = ()
    norm_offset: float = 0.0  # already added to each norm's weight

    def rename(self, name: str) -> str | None:
        """The family's name for a tensor, with `{}` for an expert's number."""
        match name.split("."):
            case ["blk", number, part, "weight" | "bias" as end] if part in self.layer:
                return f"{self.layers}.{number}.{self.layer[part]}.{end}"
        return self.top.get(name)

    def interleaves(self, name: str) -> bool:
        return name.split(".")[-2] in self.interleaved


ARCHITECTURES = {
    "llama": Architecture("llama", _LAYER | _MIXTRAL, _TOP, interleaved=("attn_q", "attn_k")),
    "qwen2": Architecture("qwen2", _LAYER, _TOP),
    "qwen3": Architecture("qwen3", _LAYER | _HEAD_NORMS, _TOP),
    "qwen3moe": Architecture("qwen3_moe", _LAYER | _HEAD_NORMS | _QWEN_EXPERTS, _TOP),
    "gemma2": Architecture("gemma2", _GEMMA, _TOP, norm_offset=1.0),
    "gemma3": Architecture("gemma3_text", _GEMMA | _HEAD_NORMS, _TOP, norm_offset=1.0),
    "phi3": Architecture("phi3", _PHI, _TOP),
    "gpt2": Architecture("gpt2", _GPT2, _GPT2_TOP, layers="h"),
}
