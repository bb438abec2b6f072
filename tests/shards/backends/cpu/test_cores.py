import os
from dataclasses import replace
from pathlib import Path

import pytest

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.host import node_cpus, spin_seconds, usable_cores
from shardline_proto.shard_config import Host, ShardConfig

V1, V2 = "sys/fs/cgroup/cpu/", "sys/fs/cgroup/"
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture(autouse=True)
def eight_processors(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("", {}, 8),
        ("0::/", {V2 + "cpu.max": "max 100000"}, 8),
        ("0::/", {V2 + "cpu.max": "250000 100000"}, 2),
        ("0::/", {V2 + "cpu.max": "50000 100000"}, 1),
        ("0::/", {V2 + "cpu.max": "1600000 100000"}, 8),
        ("0::/a/b", {V2 + "a/b/cpu.max": "max 100000", V2 + "a/cpu.max": "300000 100000"}, 3),
        ("2:cpu,cpuacct:/x", {V1 + "cpu.cfs_quota_us": "400", V1 + "cpu.cfs_period_us": "100"}, 4),
        ("1:cpu:/", {V1 + "cpu.cfs_quota_us": "-1", V1 + "cpu.cfs_period_us": "100000"}, 8),
        ("", {SIBLINGS.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}, 4),
    ],
)
def test_usable_cores(tmp_path, groups, files, expected):
    write_files(tmp_path, {"proc/self/cgroup": groups, **files})
    assert usable_cores(tmp_path) == expected


def test_ranks_are_dealt_to_numa_nodes_only_if_they_divide_evenly(tmp_path):
    def cpus_of(ranks):
        return [node_cpus(rank, ranks, tmp_path) for rank in range(ranks)]

    assert cpus_of(2) == [None, None]
    nodes = {f"sys/devices/system/node/node{cpu % 2}/cpu{cpu}": "" for cpu in range(16)}
    write_files(tmp_path, nodes | {"sys/devices/system/node/node2/cpulist": ""})  # memory alone
    assert cpus_of(4) == [{0, 2, 4, 6}] * 2 + [{1, 3, 5, 7}] * 2
    assert cpus_of(1) + cpus_of(3) == [None] * 4


def test_threads_spin_less_under_a_quota(tmp_path):
    def spin_under(limit):
        write_files(tmp_path, {"proc/self/cgroup": "0::/", V2 + "cpu.max": f"{limit} 100000"})
        return spin_seconds(tmp_path)

    assert spin_under(50000) == spin_under(200000) < spin_under("max")


@pytest.mark.parametrize(
    ("usable", "changes", "shares"),
    [
        (8, {}, [3, 3, 2]),
        (2, {}, [1, 1, 1]),
        (2, {}, [2]),
        (11, {"num_replicas": 2}, [3, 2]),
        (8, {"threads": 5}, [5, 5]),
        (8, {"host": Host(1, 2)}, [4, 4, 4, 4]),
    ],
)
def test_ranks_share_the_cores(monkeypatch, usable, changes, shares):
    monkeypatch.setattr("shardline_proto.shard_config.usable_cores", lambda: usable)
    alone = ShardConfig.alone(ModelConfig(folder=Path()), "cpu")
    config = replace(alone, world_size=len(shares), **changes)
    assert [replace(config, rank=rank).thread_count for rank in range(len(shares))] == shares
