"""Which sums go through symmetric memory. gloo stands in for NCCL, and for torch's kernel."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from shardline_shards.collectives import symmetric
from shardline_shards.collectives.distributed import Distributed

SCHEMA = torch.ops.symm_mem.one_shot_all_reduce_copy.default._schema


@pytest.mark.parametrize("fault", [None, "no memory", "no switch", "wrong sum"])
def test_all_ranks_use_it_or_none(fault, monkeypatch):
    store, own = dist.HashStore(), threading.local()

    def has(kind):
        return fault == kind and own.group.rank == 1

    def empty(*size, **options):
        if has("no memory"):
            raise RuntimeError("CUDA driver error")
        return torch.empty(*size, **options)

    def one_shot(*arguments):
        given = dict(zip((each.name for each in SCHEMA.arguments), arguments, strict=True))
        assert given["symm_buffer"].shape == given["local_input"].shape
        own.calls += 1
        return own.group.gather(given["local_input"]).sum(0) + has("wrong sum")

    def rendezvous(*_):
        return SimpleNamespace(multicast_ptr=not has("no switch"))

    monkeypatch.setattr(symmetric.symmetric_memory, "empty", empty)
    monkeypatch.setattr(symmetric.symmetric_memory, "rendezvous", rendezvous)
    monkeypatch.setattr(torch.ops.symm_mem, "one_shot_all_reduce_copy", one_shot)
    small = torch.ones(3, 8, dtype=torch.bfloat16)
    terms = small, small.float(), small.half(), small[:, :3], torch.ones(1 << 19)

    def rank(index):
        own.group, own.calls, used = Distributed.gloo(store, index, 2, 60), 0, []
        own.group._group._set_group_name("ranks")
        own.group.try_symmetric_memory(torch.device("cpu"))
        for x in terms:
            own.calls = 0
            assert own.group.sum(x * (index + 1)).eq(3).all()
            used.append(own.calls)
        return used, own.group

    with ThreadPoolExecutor(2) as pool:
        for used, _ in list(pool.map(rank, range(2))):
            assert used == ([0] * 5 if fault else [1, 1, 0, 0, 0])
