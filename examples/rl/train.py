"""Teaches SmolLM2 to answer in a few words. Shardline samples, and peft learns.

shardline serve --enable-lora --admin-key secret
python examples/rl/train.py http://127.0.0.1:3000 secret
"""

import sys
import tempfile

import httpx
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

QUESTIONS = ["Tell me about the sea.", "What is a cat?", "Describe winter.", "Why do we sleep?"]
STEPS, SAMPLES, MOST_TOKENS = 16, 8, 24


def reward(choice: dict) -> float:
    """1 for an answer that ends by itself in time."""
    return float(choice["finish_reason"] == "stop")


def loss_of(model: torch.nn.Module, prompt: list[int], choices: list[dict]) -> torch.Tensor:
    """REINFORCE, with the mean reward of one question's answers as the baseline."""
    rewards = torch.tensor([reward(choice) for choice in choices])
    answers = [torch.tensor(choice["token_ids"]) for choice in choices]
    targets = torch.nn.utils.rnn.pad_sequence(answers, batch_first=True, padding_value=-100)
    ids = torch.cat([torch.tensor([prompt] * len(choices)), targets.clamp(min=0)], dim=1)
    logits = model(ids[:, :-1], logits_to_keep=targets.shape[1]).logits
    surprise = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    return (surprise.sum(1) * (rewards - rewards.mean())).mean()


def main(url: str, admin_key: str) -> None:
    server = httpx.Client(base_url=url, headers={"x-api-key": admin_key}, timeout=600)
    base = server.get("/info").raise_for_status().json()["model_id"]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=3e-4)
    for step in range(STEPS):
        with tempfile.TemporaryDirectory() as folder:  # the server takes a copy
            model.save_pretrained(folder)
            adapter = {"lora_name": "policy", "lora_path": folder, "load_inplace": True}
            server.post("/v1/load_lora_adapter", json=adapter).raise_for_status()
        rewards = []
        for number, question in enumerate(QUESTIONS):
            body = {
                "model": "policy",
                "messages": [{"role": "user", "content": f"{question} Be brief."}],
                "n": SAMPLES,
                "max_tokens": MOST_TOKENS,
                "seed": step * len(QUESTIONS) + number,
                "return_token_ids": True,
            }
            reply = server.post("/v1/chat/completions", json=body).raise_for_status().json()
            loss_of(model, reply["prompt_token_ids"], reply["choices"]).backward()
            rewards += map(reward, reply["choices"])
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: reward {sum(rewards) / len(rewards):.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
