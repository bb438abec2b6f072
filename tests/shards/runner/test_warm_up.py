import pytest
import torch

from shardline_shards import warm_up
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.collectives.base import Alone
from shardline_shards.errors import SetupError, is_out_of_memory
from shardline_shards.hardware.cpu import Cpu
from shardline_shards.hardware.host import available_memory, usable_cores
from tests.shards.runner.harness import TableModel, bounds, random_table


class Measured(Cpu):
    """Runs the largest step, as a GPU does."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens = tokens

    def spare_bytes(self, largest_step):
        largest_step()
        return self.tokens * TableModel.cache_bytes_per_token


def warm(tokens, model=None, collectives=None, **fields):
    model = model or TableModel(random_table(1, 301))
    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    parts = Measured(tokens), collectives or Alone(), bounds(**fields)
    blocks, _, cost = warm_up.WarmUp(model, backend, *parts).run()
    assert model.allocations[-1] == (blocks + 1, bounds(**fields).max_sequence_tokens)
    return blocks, cost


@pytest.mark.parametrize(
    ("room", "fields", "blocks"),
    [
        (16 * 401, {}, 100),  # a quarter
        (16 * 41, {}, 16),  # but one whole sequence
        (16 * 11, {}, 10),  # if that fits
        (
            10**12,
            {"max_sequences": 3, "max_sequence_tokens": 17},
            6,
        ),  # and no more than can be used
        (16 * 401, {"max_cache_tokens": 16 * 400 + 15}, 400),
        (16 * 401, {"max_cache_tokens": 250, "max_sequence_tokens": 250}, 16),
        (16 * 401, {"max_cache_tokens": 10**9, "max_sequences": 2}, 32),
        (16 * 401, {"max_sequences": 1, "max_sequence_tokens": 2, "max_step_tokens": 1}, 1),
    ],
)
def test_the_size_of_the_cache(room, fields, blocks):
    assert warm(room, **fields)[0] == blocks


def test_the_smallest_rank_sets_the_size():
    class Pair(Alone):
        def gather(self, x):
            return torch.stack([x, torch.full_like(x, 16 * 81)])

    assert warm(16 * 401, collectives=Pair())[0] == 20


def test_a_cache_that_cannot_fit_is_refused_with_both_numbers():
    with pytest.raises(SetupError, match=r"max-batch-total-tokens is 6416.* 6400 tokens"):
        warm(16 * 401, max_cache_tokens=16 * 401)
    with pytest.raises(SetupError, match="too little memory"):
        warm(-5)


def test_the_largest_step_reaches_every_bound():
    model = TableModel(random_table(1, 301))
    warm(10**6, model, max_sequences=5, max_sequence_tokens=100, max_step_tokens=230)
    batch = model.batches[0]
    assert (len(batch.token_ids), len(batch.context_lengths)) == (230, 5)
    assert batch.max_context_length == 100
    assert all(batch.cache_slots.max() < 16 for batch in model.batches)


def test_running_out_of_memory_names_the_flag():
    class Hungry(TableModel):
        def forward(self, batch):
            return torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(SetupError, match="--max-batch-prefill-tokens"):
        warm(10**6, Hungry(random_table(1, 301)))
    assert is_out_of_memory(MemoryError())
    assert not is_out_of_memory(RuntimeError("shape mismatch"))


def test_the_cost_of_a_step_is_recovered(monkeypatch):
    class Timed(TableModel):
        now = 0.0

        def forward(self, batch):
            tokens, end = len(batch.token_ids), batch.max_context_length
            self.now += 7e-3 + tokens * (1e-3 + (end - tokens / 2) * 1e-6)
            return super().forward(batch)

    model = Timed(random_table(1, 301))
    monkeypatch.setattr(warm_up.time, "perf_counter", lambda: model.now)
    _, cost = warm(10**6, model)
    found = cost.step_seconds, cost.token_seconds, cost.pair_seconds
    assert found == pytest.approx((7e-3, 1e-3, 1e-6), rel=0.01)


HOSTS = {
    "unlimited": ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max"}, 1024000),
    "v2, limited by a parent": (
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "9000\n",
            "sys/fs/cgroup/pod/memory.current": "4000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 1\ninactive_file 500\n",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
        },
        5500,
    ),
    "v1, mounted as the top": (
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "2000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
        },
        7000,
    ),
}


@pytest.mark.parametrize("name", HOSTS)
def test_container_limits_are_honoured(name, tmp_path, monkeypatch):
    files, memory = HOSTS[name]
    for path, text in {"proc/meminfo": "MemAvailable:  1000 kB\n", **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    assert available_memory(tmp_path) == memory
    assert usable_cores(tmp_path) == (8 if name == "unlimited" else 1)
