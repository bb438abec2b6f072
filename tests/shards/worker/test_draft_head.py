"""A multi-token head guesses what transformers' layers would, and changes no answer."""

import pytest
import torch
from transformers.modeling_layers import MtpModel

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.hardware.cpu import Cpu
from shardline_shards.worker.warm_up import WarmUp
from tests.checkpoints import edit_config, make_checkpoint, oracle
from tests.draft_heads import HEADS, with_head
from tests.shards.backends.cuda.conftest import interpreter  # noqa: F401
from tests.shards.backends.cuda.stand_ins import record_eagerly
from tests.shards.models.harness import PROMPTS, Group
from tests.shards.worker.harness import Steps, bounds, by_row

BLOCKS = 23
FEW = [70, 71]  # among so few tokens, guesses are both right and wrong


@torch.no_grad()
def guesses_of(model, head, tokens, count, allowed):
    ids = torch.tensor([tokens])
    states, ids = model.base_model(ids[:, :-1], use_cache=False).last_hidden_state, ids[:, 1:]
    for _ in range(count):
        last = head(model.get_input_embeddings()(ids), states)[:, -1:]
        guess = allowed[model.lm_head(last)[0, 0, allowed].argmax()]
        states, ids = torch.cat([states, last], 1), torch.cat([ids, torch.tensor([[guess]])], 1)
    return ids[0, len(tokens) - 1 :].tolist()


def rounds(group, rank, allowed, counts):
    """For each chunk with drafts: the tokens before them, the drafts, and the tokens that came."""
    model, found = group.models[rank], []
    sizes = {"max_cache_tokens": 16 * BLOCKS, "block_counts": [BLOCKS] * len(model.cache_groups)}
    limits = bounds(max_sequences=3, max_sequence_tokens=64, max_drafts=3, **sizes)
    runner, _ = WarmUp(model, group.backends[rank], Cpu(), group.collectives[rank], limits).run()
    steps, tokens = Steps(BLOCKS, 2), [PROMPTS[0][:20], PROMPTS[2][:]]
    mask = sum(1 << id for id in allowed).to_bytes(40, "little")
    for slot, prompt in enumerate(tokens):
        steps.join(slot, prompt, allowed_mask=mask)
        steps.step.new_blocks.extend(
            n for g in (0, 1) for c in range(4) for n in (slot, g, c, 4 * slot + c)
        )
    recurrent, states = model.cache_groups[-1].recurrent, [-1, -1]

    def run(chunks):
        """Each is a slot, its real tokens, its drafts and whether it samples."""
        step, starts = steps.step, dict(steps.computed)
        for index, (slot, length, drafts, samples) in enumerate(chunks):
            blocks = list(step.new_blocks)
            steps.row(slot, length, samples, [0] * drafts)
            step.new_blocks[:] = blocks
            if recurrent:  # the state after position p goes to a block of its own
                step.state_reads.append(states[slot])
                for position in range(starts[slot] + length - 1, steps.computed[slot]):
                    step.state_writes.extend([index, position, 8 * slot + position % 8])
        launched = runner.launch(steps.take())
        results = by_row(launched.result()) if rank == 0 else None
        shared = [
            [len(ids), *ids, 0, 0, 0, 0][:5] for ids, _, _ in results or [([],) * 3] * len(chunks)
        ]
        shared = group.collectives[rank].broadcast(torch.tensor(shared)).tolist()
        guessed = launched.drafts.tolist()
        for (slot, length, drafts, _), (count, *ids) in zip(chunks, shared, strict=True):
            if drafts:
                found.append((tokens[slot], guessed[:drafts], ids[:count]))
                del guessed[:drafts]
            tokens[slot] = tokens[slot] + ids[:count]
            steps.computed[slot] = starts[slot] + length + max(count - 1, 0)
            states[slot] = 8 * slot + (steps.computed[slot] - 1) % 8

    run([(0, 9, 0, 0)])
    run([(0, 11, 0, 1), (1, 7, 0, 1)])
    for each in counts:
        run([(slot, 1, drafts, 1) for slot, drafts in enumerate(each) if drafts is not None])
    return found


def check(folder, family, allowed, counts, **options):
    head, model = with_head(folder, family), oracle(folder)
    group = Group(folder, draft_head=True, **options)
    found, *others = group._on_every_rank(lambda rank: rounds(group, rank, allowed, counts))
    assert all(other == found for other in others)
    for tokens, drafts, ids in found:
        assert drafts == guesses_of(model, head, tokens, len(drafts), allowed)
        with torch.no_grad():
            logits = model(torch.tensor([tokens + ids]), use_cache=False).logits[
                0, len(tokens) - 1 : -1
            ]
        assert ids == [allowed[best] for best in logits[:, allowed].argmax(-1)]
    return group, found


@pytest.mark.parametrize("family", HEADS)
def test_its_guesses_are_those_of_transformers_layers(tmp_path, family):
    counts = [(3, 1), (0, 2), (2, None), (1, 3)]
    group, _ = check(tmp_path, family, list(range(300)), counts, backend="cpu")
    facts = describe_model(ModelConfig(folder=tmp_path, dtype="float32", draft_head=True), 1)
    assert facts.cache_groups == (tuple(group.models[0].cache_groups),)
    reference = Group(tmp_path, draft_head=True).models[0]
    assert facts.weight_bytes == (reference.weight_bytes,)


@pytest.mark.parametrize(
    ("family", "backend", "allowed"),
    [("glm4_moe", "cpu", [*FEW, 72]), ("qwen3_5_text", "reference", FEW)],
)
def test_it_goes_on_from_the_last_right_guess_on_two_ranks(tmp_path, family, backend, allowed):
    _, found = check(tmp_path, family, allowed, [(3, 2)] * 9, backend=backend, ranks=2)
    assert {len(ids) for _, _, ids in found} >= {1, 2, 3}


def test_with_adapters(tmp_path):
    with_head(tmp_path, "glm4_moe")

    def guessed(**flags):
        group = Group(tmp_path, backend="cpu", draft_head=True, **flags)
        return group._on_every_rank(lambda rank: rounds(group, rank, FEW, [(2, 2)] * 2))

    assert guessed(takes_adapters=True) == guessed()


@pytest.mark.long
def test_in_the_cuda_backends_graphs(tmp_path, interpreter, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Cpu, "probe_context", 2)

    def backend(dtype):
        return CudaBackend(interpreter, dtype, (2, 8), record_eagerly)

    check(tmp_path, "qwen3_5_text", list(range(300)), [(2, 1)], backend=backend)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
@torch.no_grad()
def test_transformers_reads_the_same_head_from_these_files(tmp_path, family):
    head, model = with_head(tmp_path, family), oracle(tmp_path)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\..*"]  # it names the real depth
    ids, theirs = torch.tensor([PROMPTS[2]]), MtpModel.from_pretrained(model)
    states = model.base_model(ids[:, :-1]).last_hidden_state
    found = theirs.forward_layer(0, states, torch.arange(1, 7)[None], None, ids[:, 1:])
    torch.testing.assert_close(
        found, head(model.get_input_embeddings()(ids[:, 1:]), states), atol=1e-4, rtol=0
    )


def test_a_model_without_one_is_refused_by_its_config_or_by_its_weights(tmp_path):
    with pytest.raises(SetupError, match="`llama` model has no multi-token head"):
        Group(make_checkpoint(tmp_path / "llama"), draft_head=True)
    with pytest.raises(SetupError, match="saved without their multi-token head"):
        Group(make_checkpoint(tmp_path, "deepseek_v3"), draft_head=True)
    edit_config(tmp_path, without=["num_mtp_layers"], num_nextn_predict_layers=0)  # as Kimi K2
    with pytest.raises(SetupError, match="`deepseek_v3` model has no multi-token head"):
        Group(tmp_path, draft_head=True)


def test_a_head_that_is_not_used_is_no_part_of_the_architecture(tmp_path):
    """Or new weights that were saved without it could not take the place of these."""
    before = describe_model(
        config := ModelConfig(folder=make_checkpoint(tmp_path, "qwen3_next")), 1
    )
    edit_config(tmp_path, mtp_num_hidden_layers=0)
    assert describe_model(config, 1).spec == before.spec
