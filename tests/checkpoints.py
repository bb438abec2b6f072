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
}
OTHER_FAMILIES = {
    "gpt_neox": {"intermediate_size": 320},
    "starcoder2": {**_GROUPED, "sliding_window": WINDOW},
    "olmo2": _GROUPED,
    "granite": {**_GROUPED, "logits_scaling": 2.0, "attention_multiplier": 0.1},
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
