"""Under --exact, neither a token's batch nor its chunk changes a bit."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from shardline_checkpoint.errors import SetupError
from shardline_shards.backends.cuda import attention as launches
from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.collectives.distributed import Distributed
from shardline_shards.worker.shard import Shard
from tests.checkpoints import NATIVE_FAMILIES, make_checkpoint
from tests.shards.backends.cpu.cases import batch_of, qkv_width, random_attention
from tests.shards.backends.cuda.comparison import moved, precisions
from tests.shards.models.harness import PROMPTS, Group, assert_close
from tests.shards.worker.harness import shard_config

FAMILIES = [
    pytest.param(family, marks=() if family == "llama" else pytest.mark.long)
    for family in NATIVE_FAMILIES
]


@precisions(torch.float32)
@pytest.mark.parametrize("options", [{}, {"window": 70, "sinks": True}], ids=str)
def test_attention_has_the_same_bits_in_any_chunks(device, dtype, options, monkeypatch):
    monkeypatch.setattr(launches, "SEGMENT", 64)
    attention, table = moved(random_attention(2, 1, 16, **options), device), list(range(9))
    qkv = torch.randn(135, qkv_width(attention)).to(device, dtype)

    def results(exact, *ends):
        backend = CudaBackend(device, dtype, exact=exact)
        cache, spans = backend.cache(9, 1, 16), pairwise([0, *ends, 135])
        batches = ((qkv[a:b].clone(), moved(batch_of([(table, a, b)]), device)) for a, b in spans)
        return torch.cat([backend.attend(x, cache, batch, attention) for x, batch in batches])

    chunks = 61, 62, 67, 68, 130, 131, 134
    assert torch.equal(results(True), results(True, *chunks))
    torch.testing.assert_close(results(True), results(False), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_the_same_bits_in_any_batch(device, family, tmp_path):
    folder, prompts = make_checkpoint(tmp_path, family), [PROMPTS[0][:6], PROMPTS[1][:3]]
    group = Group(folder, backend=lambda dtype: CudaBackend(device, dtype, exact=True))
    alone = group.logits(prompts[:1], [(6,)])[0]
    assert torch.equal(group.logits(prompts, [(5, 1), (1, 2)])[0], alone)
    assert_close(alone.cpu(), Group(folder).logits(prompts[:1], [(6,)])[0])


def test_ranks_add_in_their_order():
    terms, store = (
        torch.randn(3, 4096, generator=torch.Generator().manual_seed(0)),
        dist.HashStore(),
    )

    def rank(index):
        group = Distributed.gloo(store, index, 3, 60)
        group.add_in_rank_order()
        return group.sum(terms[index].clone()), group

    with ThreadPoolExecutor(3) as pool:
        for total, group in list(pool.map(rank, range(3))):
            assert group.bit_exact
            assert torch.equal(total, terms[0] + terms[1] + terms[2])


def test_a_backend_that_cannot_be_exact_does_not_start(tmp_path):
    config = shard_config(make_checkpoint(tmp_path), tmp_path, backend="reference", exact=True)
    with pytest.raises(SetupError, match="--exact cannot hold: the reference backend's results"):
        Shard.load(config)
