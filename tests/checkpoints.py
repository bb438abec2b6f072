"""Tiny random checkpoints, written by transformers, which is also their oracle.

They are awkward on purpose: no bias is zero and no norm is one, the vocabulary is odd, there are
two KV heads for four query heads, and a window is shorter than a test's prompt.
"""

import json
import string
from pathlib import Path

import bitsandbytes
import torch
from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

logging.disable_progress_bar()

VOCAB_SIZE = 301
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
EOS_TOKEN_ID = 2
WINDOW = 24
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": EOS_TOKEN_ID,
    "pad_token_id": 0,
}
_GROUPED = {"num_key_value_heads": 2, "intermediate_size": 320}
_GEMMA = {**_GROUPED, "head_dim": 64, "sliding_window": WINDOW, "query_pre_attn_scalar": 48}
_ONE_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
_DELTA = {
    **_GROUPED,
    "head_dim": 64,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 64,
}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
_SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
}
_LATENT = {
    **_SIGMOID_EXPERTS,
    "intermediate_size": 320,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 48,
    "v_head_dim": 64,
}
_GEMMA4 = {
    **_GROUPED,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 3.0,
}
_GRANITE = {
    **_GROUPED,
    "logits_scaling": 2.0,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
}

NATIVE_FAMILIES = {
    "llama": {**_GROUPED, "attention_bias": True, "mlp_bias": True},
    "mistral": {**_GROUPED, "sliding_window": WINDOW},
    "qwen2": {**_GROUPED, **_ONE_WINDOW, "tie_word_embeddings": True},
    "qwen3": {**_GROUPED, **_ONE_WINDOW, "head_dim": 128, "attention_bias": True},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {
        **_GEMMA,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {**_GROUPED, "sliding_window": WINDOW, "partial_rotary_factor": 0.75},
    "gpt2": {"n_inner": 320},
    "mixtral": {**_GROUPED, "sliding_window": WINDOW, "num_local_experts": 4},
    "qwen3_moe": {
        **_GROUPED,
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 256,
        "mlp_only_layers": [0],
    },
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _QWEN_EXPERTS,
    "qwen3_next": {**_DELTA, **_QWEN_EXPERTS, "mlp_only_layers": [1], "attention_bias": True},
    "gpt_oss": {**_GROUPED, "sliding_window": WINDOW, "num_local_experts": 6, "swiglu_limit": 1.0},
    "gemma4_text": {
        **_GEMMA4,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB_SIZE,
    },
    "gemma4_moe": {
        **_GEMMA4,
        "model_type": "gemma4_text",
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "deepseek_v3": {
        **_LATENT,
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "q_lora_rank": 64,
        "rope_scaling": {
            "type": "yarn",
            "factor": 8.0,
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
            "original_max_position_embeddings": 64,
        },
    },
    "glm4_moe_lite": {
        **_LATENT,
        "q_lora_rank": None,
        "rope_interleave": False,
        "attention_bias": True,
    },
    "glm4_moe": {**_GROUPED, **_SIGMOID_EXPERTS, "attention_bias": True, "use_qk_norm": True},
    "llama4_text": {
        **_GROUPED,
        "head_dim": 64,
        "intermediate_size_mlp": 256,
        "num_local_experts": 4,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 2,
        "attention_chunk_size": WINDOW,
        "floor_scale": 8,
    },
    "smollm3": {**_GROUPED, "no_rope_layer_interval": 2},
    "ministral3": {
        **_GROUPED,
        "head_dim": 64,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.1,
        },
    },
    "granite": _GRANITE,
    "granitemoe": {**_GRANITE, "num_local_experts": 4},
    "granitemoeshared": {**_GRANITE, "num_local_experts": 4, "shared_intermediate_size": 48},
    "granitemoehybrid": {
        **_GRANITE,
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 4,
        "shared_intermediate_size": 128,
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_proj_bias": True,
    },
    "nemotron_h": {
        **_GROUPED,
        **_SIGMOID_EXPERTS,
        "num_hidden_layers": 4,
        "head_dim": 64,
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
        "moe_shared_expert_intermediate_size": 128,
        "moe_latent_size": 64,
    },
}
OTHER_FAMILIES = {
    "gpt_neox": {"intermediate_size": 320},
    "starcoder2": {**_GROUPED, "sliding_window": WINDOW},
    "olmo2": _GROUPED,
    "cohere": {**_GROUPED, "logit_scale": 0.5},
}
# --quantize, as transformers' settings
BITSANDBYTES = {
    "bitsandbytes-nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "bitsandbytes-fp4": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
    "bitsandbytes": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
}


def make_checkpoint(folder: Path, family="llama", *, dtype=torch.float32, **options) -> Path:
    """Write a model and a tokenizer. `options` go to its config; the weights never vary."""
    random_model(family, **options).to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def tiny_config(family="llama", **options):
    """An entry that is a variant of a family names its `model_type`."""
    options = {**_SHAPE, **(NATIVE_FAMILIES | OTHER_FAMILIES).get(family, {}), **options}
    options = json.loads(json.dumps(options))  # transformers edits its input
    return AutoConfig.for_model(options.pop("model_type", family), **options)


def random_model(family="llama", **options):
    return randomize(AutoModelForCausalLM.from_config(tiny_config(family, **options)))


def randomize(model):
    generator = torch.Generator().manual_seed(0)
    saved = model.state_dict()  # some buffers are learnt too, such as a router's bias
    buffers = [x for name, x in model.named_buffers() if name in saved and x.is_floating_point()]
    for parameter in (*model.parameters(), *buffers):
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = noise * 0.06 if parameter.ndim > 1 else parameter.data + noise * 0.1
    return model.eval()


def write_tokenizer(folder: Path) -> None:
    """A byte-level BPE of VOCAB_SIZE tokens, with a ChatML template."""
    merges = [("Ġ", letter) for letter in string.ascii_letters]
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = merges[: VOCAB_SIZE - len(tokens)]
    tokens += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[1],
        "eos_token": SPECIAL_TOKENS[EOS_TOKEN_ID],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_config(folder: Path, *, without=(), **changes) -> None:
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: config[key] for key in config if key not in without}))


def oracle(folder: Path, **options):
    """transformers' own model, in float32, with the attention that honours every option."""
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    )


def quantized_oracle(folder, **settings):
    model = oracle(folder, quantization_config=BitsAndBytesConfig(**settings), device_map="cpu")
    for module in model.modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False  # that path multiplies in bfloat16
    return model


def with_dequantized_weights(folder, quantized):
    """A float model that holds what `quantized` stands for."""
    model, replaced = oracle(folder), 0
    for name, module in quantized.named_modules():
        if isinstance(module, bitsandbytes.nn.Linear4bit):
            weight = dequantize_4bit(module.weight.data, module.weight.quant_state)
        elif isinstance(module, bitsandbytes.nn.Linear8bitLt):
            weight = int8_vectorwise_dequant(module.weight.data, module.weight.SCB)
        else:
            continue
        target = model.get_submodule(name)
        target.weight.data = (weight.T if isinstance(target, Conv1D) else weight).float()
        replaced += 1
    assert replaced
    return model


def oracle_logits(model, token_ids) -> torch.Tensor:
    """[tokens, vocabulary]"""
    with torch.no_grad():
        return model(torch.tensor([list(token_ids)]), use_cache=False).logits[0]
