"""Adapters through the runner, against peft."""

import functools

import pytest
import torch

from shardline_checkpoint.adapters.private_copy import read_adapter
from shardline_checkpoint.adapters.targets import slot_values, targets_of
from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.model_layout import Layout
from shardline_checkpoint.resolve import resolve
from shardline_router.transport.messages import adapter_command
from shardline_shards.hardware.cpu import Cpu
from shardline_shards.worker.runner import Runner
from tests.adapters import KINDS, adapted_oracle, train_adapter
from tests.checkpoints import (
    BITSANDBYTES,
    oracle,
    oracle_logits,
    quantized_oracle,
    with_dequantized_weights,
)
from tests.shards.models.harness import BACKENDS, PROMPTS, Group
from tests.shards.worker.harness import Steps, accelerated, bounds, by_row

PROMPT, NEW = PROMPTS[0][:19], 3
SLOTS, RANK, BLOCKS = 3, 21, 64


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    @functools.cache
    def train(kind, family="llama"):
        return train_adapter(tmp_path_factory.mktemp(kind), tiny(family)[0], **KINDS[kind])

    return train


def serve(base, *rounds, **options):
    """A round is the folders to put in slots, and each sequence's slot; they share every step.

    For the last round's sequences: the tokens, and the logprobs of all but the first.
    """
    adapted = any(loads for loads, _ in rounds)
    group = Group(base, takes_adapters=adapted, **options)
    targets = targets_of(resolve(ModelConfig(folder=base)).spec)

    def run(rank):
        model, results = group.models[rank], []
        if adapted:
            model.adapters.allocate(SLOTS, RANK)
        forward = accelerated(model, group.backends[rank], BLOCKS, 64)
        runner = Runner(
            model, forward, Cpu(), group.collectives[rank], bounds(), group.backends[rank]
        )
        steps = Steps(BLOCKS, len(model.cache_groups))
        for loads, slots in rounds:
            for slot, folder in loads.items():
                model.adapters.load(adapter_command(slot, read_adapter(folder, targets)).adapter)
            for index, slot in enumerate(slots):
                steps.prompt(index, PROMPT, score_prompt=True, logprobs="raw")
                if slot is not None:
                    steps.step.joins[-1].adapter_slot = slot
            results = []
            for _ in range(NEW):
                launched = runner.launch(steps.take())
                results += [] if rank else [by_row(launched.result())]
                for index in range(len(slots)):
                    steps.row(index)
            steps.take()
        return results

    return [
        (
            PROMPT + [ids[0] for ids, _, _ in rows],
            [*rows[0][2].prompt_logprobs, *(logprobs[0] for _, logprobs, _ in rows)],
        )
        for rows in zip(*group._on_every_rank(run)[0], strict=True)
    ]


def distance(answer, model):
    tokens, logprobs = answer
    expected = oracle_logits(model, tokens[:-1]).log_softmax(-1)[range(len(logprobs)), tokens[1:]]
    return float((torch.tensor(logprobs) - expected).abs().max())


def assert_like_peft(answer, make_base, folder, within=2e-4):
    assert distance(answer, adapted_oracle(make_base(), folder)) < within
    assert distance(answer, make_base()) > 0.05  # or the adapter would prove nothing


@pytest.mark.parametrize(("backend", "ranks"), [("reference", 2), ("cpu", 1), ("cpu", 3)])
def test_adapters_and_the_base_share_a_step(tiny, trained, backend, ranks):
    base, folders = tiny("llama")[0], [trained(kind) for kind in KINDS]
    batch = dict(enumerate(folders)), [0, 1, 2, None]
    *answers, plain = serve(base, batch, backend=backend, ranks=ranks)
    for answer, folder in zip(answers, folders, strict=True):
        assert_like_peft(answer, lambda: oracle(base), folder)
    assert distance(plain, oracle(base)) < 2e-4


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("gpt2", "all-linear"),  # transposed, with one matrix for queries, keys and values
        ("phi3", "all-linear"),  # and one for the gate and `up`
        ("qwen2", ["lm_head", "k_proj"]),  # a tied head
        ("gemma2", "all-linear"),
        ("mixtral", ["q_proj", "o_proj"]),
    ],
)
def test_families(tiny, tmp_path, family, modules):
    base = tiny(family)[0]
    folder = train_adapter(tmp_path, base, r=4, lora_alpha=16, target_modules=modules)
    [answer] = serve(base, ({1: folder}, [1]), backend="cpu", ranks=2)
    assert_like_peft(answer, lambda: oracle(base), folder)


def test_over_quantised_weights(tiny, trained):
    base, folder, quantize = tiny("llama")[0], trained("everything"), "bitsandbytes-nf4"
    quantized = quantized_oracle(base, **BITSANDBYTES[quantize])
    [answer] = serve(base, ({0: folder}, [0]), backend="cpu", quantize=quantize)
    assert_like_peft(answer, lambda: with_dequantized_weights(base, quantized), folder, 2e-3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_slot_keeps_nothing_of_its_last_adapter(tiny, trained, backend):
    base, small = tiny("llama")[0], {0: trained("one-layer")}
    earlier = ({0: trained("everything")}, [0]), ({0: trained("patterned")}, [0])
    fresh = serve(base, (small, [0]), backend=backend)
    assert serve(base, *earlier, (small, [0]), backend=backend) == fresh


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_bits_depend_on_neither_the_batch_nor_the_shards(tiny, trained, dtype):
    base, folders = tiny("llama")[0], [trained(kind) for kind in KINDS]
    run = functools.partial(serve, base, backend="cpu", dtype=dtype)
    mixed = run((dict(enumerate(folders)), [1, 0, 0, None, 2, 0]))
    assert [mixed[1], mixed[2], mixed[5]] == run(({2: folders[0]}, [2]), ranks=2) * 3
    assert [mixed[3]] == run(({}, [None]))  # from a model that takes no adapters


def test_the_size_check_counts_what_slots_hold(tiny):
    base = tiny("qwen2")[0]
    spec = resolve(ModelConfig(folder=base)).spec
    for rank, model in enumerate(Group(base, 3, takes_adapters=True).models):
        model.adapters.allocate(1, 17)
        held = sum(m.lora.a.numel() + m.lora.b.numel() for m in model.adapters._matrices)
        assert held == slot_values(Layout(spec, rank, 3), 17)
