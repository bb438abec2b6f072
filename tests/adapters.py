"""Adapters that peft trains and saves. peft is also their oracle."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.checkpoints import VOCAB_SIZE, oracle

# Three that differ in every way that a slot could confuse.
KINDS = {
    "everything": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    "patterned": {
        "r": 5,
        "lora_alpha": 7,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj", "lm_head"],
        "rank_pattern": {"v_proj": 21, r"^model\.layers\.1\.mlp\.down_proj": 1},
        "alpha_pattern": {r"layers\.0\..*_proj": 3, "lm_head": 2.5},
    },
    "one-layer": {
        "r": 8,
        "lora_alpha": 128,
        "target_modules": ["k_proj", "o_proj"],
        "layers_to_transform": [1],
    },
}


def train_adapter(folder, base, seed=0, steps=3, **options):
    """A few steps towards repeating some random tokens, from peft's own start."""
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of tied heads, and of GPT-2's transposed matrices
        torch.manual_seed(seed)
        model = get_peft_model(oracle(base), LoraConfig(task_type="CAUSAL_LM", **options))
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=5e-3)
        tokens = torch.randint(VOCAB_SIZE, (2, 12))
        for _ in range(steps):
            optimizer.zero_grad()
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
        model.save_pretrained(folder)
    return folder


def adapted_oracle(model, folder):
    """Takes over `model`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return PeftModel.from_pretrained(model, folder).eval()
