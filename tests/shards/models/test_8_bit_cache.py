"""The oracle is transformers, with a cache that rounds what it is given."""

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_shards.worker.shard import Shard
from tests.shards.models.harness import PROMPTS, Group, cache_bytes_per_token
from tests.shards.worker.harness import bounds, shard_config

KINDS = {"fp8_e4m3fn": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@torch.inference_mode()
def logits_with_rounding(model, kind):
    class Rounding(DynamicCache):
        def update(self, keys, values, *others, **options):
            return super().update(
                keys.to(kind).float(), values.to(kind).float(), *others, **options
            )

    return torch.cat(
        [model(torch.tensor([ids]), past_key_values=Rounding()).logits[0] for ids in PROMPTS]
    )


@pytest.mark.parametrize(
    ("family", "kind", "ranks", "impl"),
    [
        ("llama", "fp8_e4m3fn", 1, "native"),
        ("gemma3_text", "fp8_e5m2", 2, "native"),
        ("llama", "fp8_e4m3fn", 1, "transformers"),
    ],
)
def test_only_the_rounding_of_keys_and_values_differs(tiny, family, kind, ranks, impl):
    folder, unrounded = tiny(family)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    group = Group(folder, ranks, cache_dtype=KINDS[kind], impl=impl)
    expected = logits_with_rounding(model, KINDS[kind])
    # A key that differs in its last bit may round the other way, so this is not value by value.
    error = (torch.cat(group.logits()) - expected).abs().mean()
    assert error < (torch.cat(unrounded) - expected).abs().mean() / 20


@pytest.mark.parametrize("kind", KINDS)
def test_the_launcher_and_a_shard_both_halve_the_cache(tiny, tmp_path, kind):
    folder, _ = tiny("llama")
    wide = ModelConfig(folder=folder, dtype="bfloat16")
    narrow = ModelConfig(folder=folder, dtype="bfloat16", kv_cache_dtype=kind)
    [before], [after] = (describe_model(each, 1).cache_bytes_per_token for each in (wide, narrow))
    shard = Shard.load(shard_config(folder, tmp_path, model=narrow))
    assert cache_bytes_per_token(shard.model) == after == before // 2
    with torch.inference_mode():
        _, ready = shard.start(bounds(max_sequences=2, max_sequence_tokens=32, max_step_tokens=32))
    assert f"torch.{ready.kv_cache_dtype}" == str(KINDS[kind])
