"""A model that drafts for itself guesses right, but only if the draft's cache is right too."""

from dataclasses import replace

import pytest
import torch

from shardline_checkpoint.describe import describe_model
from shardline_shards.speculation import by_model
from shardline_shards.worker.shard import Shard
from tests.checkpoints import make_checkpoint
from tests.shards.models.harness import PROMPTS
from tests.shards.worker.harness import Steps, bounds, by_row, shard_config

BLOCKS, NEW = 101, 60


def start(folder, draft=None):
    config = shard_config(folder, folder, backend="cpu")
    draft = draft and replace(config.model, folder=draft)
    config = replace(config, model=replace(config.model, draft=draft))
    model = (shard := Shard.load(config)).model
    paged = sum(not group.recurrent for group in model.cache_groups)
    sizes = {"max_cache_tokens": 16 * BLOCKS, "block_counts": [BLOCKS] * len(model.cache_groups)}
    runner, ready = shard.start(bounds(max_step_tokens=24, **sizes))
    assert ready.cost.HasField("draft") == bool(draft)
    assert describe_model(config.model, 1).cache_groups == (tuple(model.cache_groups),)
    return runner, Steps(BLOCKS, paged)


@torch.inference_mode()
def generate(folder, draft, guesses, **sampling):
    """Two sequences' tokens, and how many guesses were wrong. `guesses` goes by the step."""
    runner, steps = start(folder, draft)
    for slot in range(2):
        steps.prompt(slot, PROMPTS[slot], **sampling)
    tokens, wrong = [list(ids) for ids, _, _ in by_row(steps.run(runner))], 0
    reached = [len(prompt) for prompt in PROMPTS]
    for step in range(NEW):
        for slot in range(2):
            steps.row(slot, drafts=[0] * guesses(step + slot))
            # A rejected guess's block stays the sequence's own.
            new = list(zip(*[iter(steps.step.new_blocks)] * 4, strict=True))
            kept = [each for each in new if each[0] != slot or each[2] * 16 >= reached[slot]]
            steps.step.new_blocks[:] = [number for each in kept for number in each]
            reached[slot] = max(reached[slot], steps.computed[slot])
        for slot, (ids, _, _) in enumerate(by_row(steps.run(runner))):
            missed = 1 + guesses(step + slot) - len(ids)
            tokens[slot] += ids
            steps.computed[slot] -= missed
            wrong += missed
    return [each[:NEW] for each in tokens], wrong


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.3, "seed": 5}], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_it_catches_up_after_steps_with_no_drafts(tmp_path, family, sampling):
    folder = make_checkpoint(tmp_path, family, max_position_embeddings=256)
    plain, _ = generate(folder, None, lambda _: 0, **sampling)
    drafted = generate(folder, folder, lambda n: 0 if 5 < n < 40 else n % 4, **sampling)
    assert drafted == (plain, 0)


def test_a_long_backlog_takes_several_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(by_model, "CATCH_UP_TOKENS", 10)
    folder = make_checkpoint(tmp_path, max_position_embeddings=256)
    tokens, wrong = generate(folder, folder, lambda n: int(n > 30))
    assert tokens == generate(folder, None, lambda _: 0)[0]
    assert 4 <= wrong <= 12  # of 59 guesses, while 60 tokens are read 10 at a time


@pytest.mark.parametrize("vocab_size", [200, 400])
def test_wrong_guesses_change_nothing_and_vocabularies_may_differ(tmp_path, vocab_size):
    folder = make_checkpoint(tmp_path / "target", max_position_embeddings=256)
    draft = make_checkpoint(tmp_path / "draft", "qwen2", vocab_size=vocab_size)
    sampling = {"temperature": 1.0, "seed": 1}
    tokens, wrong = generate(folder, draft, lambda _: 2, **sampling)
    assert tokens == generate(folder, None, lambda _: 0, **sampling)[0]
    assert 0 < wrong < 2 * 2 * NEW
