"""Threads stand in for ranks, except where a rank has to die."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.distributed import FileStore, HashStore

from shardline_checkpoint.errors import SetupError
from shardline_shards.backends.cpu import CpuBackend
from shardline_shards.collectives.shm import SharedMemory
from tests.shards.backends.cpu.cases import batch_of, padding


def together(work, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(work, items))


def group_of(size):
    store = HashStore()
    return together(lambda rank: SharedMemory(store, rank, size, 30), range(size))


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 4), (3, 5), (2, 2, 2), (7, 40_001)])
def test_sum_is_in_rank_order_in_float32(size, dtype, shape):
    terms = torch.randn(size, *shape).to(dtype)
    expected = functools.reduce(torch.add, terms.float()).to(dtype)
    for total in together(lambda peer: peer.sum(terms[peer.rank].clone()), group_of(size)):
        assert total.dtype == dtype
        assert torch.equal(total, expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32])
@pytest.mark.parametrize("shape", [(0, 1), (3, 5), (100_003, 3)])
def test_gather_and_broadcast(dtype, shape):
    parts, group = torch.randint(0, 255, (3, *shape)).to(dtype).mT, group_of(3)
    for gathered in together(lambda peer: peer.gather(parts[peer.rank]), group):
        assert torch.equal(gathered, parts)
    for received in together(lambda peer: peer.broadcast(parts[peer.rank].clone()), group):
        assert torch.equal(received, parts[0])


@pytest.mark.parametrize(("rows", "groups", "width"), [(3, 1, 10), (700, 3, 200), (2, 1, 200_000)])
def test_uneven_columns_are_gathered_from_the_start_of_each_group(rows, groups, width):
    whole = torch.randn(rows, groups, width)
    shares = [range(3), range(3, width - 2), range(width - 2, width)]

    def gather(peer):
        own = torch.cat([whole[..., shares[peer.rank]], torch.randn(rows, groups, 5)], -1)
        return peer.gather_columns(own.flatten(1), shares, groups)

    assert all(torch.equal(each, whole.flatten(1)) for each in together(gather, group_of(3)))


def test_a_fast_rank_never_overwrites_what_a_slow_one_reads():
    def count(peer):
        sums = (peer.sum(torch.full((1, 900), float(step + peer.rank))) for step in range(1500))
        return all(bool((total == 3 * step + 3).all()) for step, total in enumerate(sums))

    assert all(together(count, group_of(3)))


def test_sums_are_replayed():
    table = torch.randn(20, 8)

    def embed_halves(peer):
        cpu, calls = CpuBackend(torch.float32, threads=1), []
        half = cpu.matrix(table.chunk(2)[peer.rank])

        def forward(batch):
            calls.append(batch)
            return peer.sum(cpu.embed(batch.token_ids, half, 10 * peer.rank))

        hidden = cpu.accelerate(forward, padding)(batch_of([([0], 0, 3)], [19, 2, 10]))
        return len(calls) == 1 and torch.equal(hidden, table[[19, 2, 10]])

    assert all(together(embed_halves, group_of(2)))


def test_a_deadline_names_the_missing_ranks_and_ends_the_group():
    first, *_ = group_of(3)
    first.timeout = 0.05
    with pytest.raises(TimeoutError, match=r"rank 1 and rank 2 did not reach .* within 0\.05 s"):
        first.sum(torch.zeros(1))
    with pytest.raises(RuntimeError, match="earlier collective"):
        first.sum(torch.zeros(1))


@pytest.mark.parametrize("rank", [0, 1])
def test_joining_has_a_deadline(rank):
    with pytest.raises(TimeoutError, match=f"rank {1 - rank} did not"):
        SharedMemory(HashStore(), rank, 2, 0.05)


def test_ranks_that_disagree_are_told():
    def disagree(peer):
        with pytest.raises(RuntimeError, match=f"rank {1 - peer.rank} .* another kind or size"):
            peer.sum(torch.zeros(1 + peer.rank))

    together(disagree, group_of(2))


def test_another_file_at_the_same_path_is_not_mapped(tmp_path):
    with (tmp_path / "other").open("wb") as other:
        store = HashStore()
        store.set("shared memory", f"/proc/{os.getpid()}/fd/{other.fileno()} shardline-0123")
        with pytest.raises(SetupError, match="--collectives gloo"):
            SharedMemory(store, 1, 2, 1)


def test_a_killed_process_is_named_and_leaves_nothing_behind(tmp_path):
    path = str(tmp_path / "store")
    script = f"""
import os, torch
from shardline_shards.collectives.shm import SharedMemory
SharedMemory(torch.distributed.FileStore({path!r}), 0, 2, 60).sum(torch.ones(4))
os.kill(os.getpid(), 9)
"""
    with subprocess.Popen([sys.executable, "-c", script]):
        peer = SharedMemory(FileStore(path), 1, 2, 60)
        assert peer.sum(torch.ones(4)).tolist() == [2] * 4
    peer.timeout = 0.05
    with pytest.raises(TimeoutError, match="rank 0"):
        peer.sum(torch.ones(4))
    name = FileStore(path).get("shared memory").decode().split()[1]
    assert f"/memfd:{name} (deleted)" in Path("/proc/self/maps").read_text()
