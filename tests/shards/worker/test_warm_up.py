import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardline_checkpoint.cache import CacheGroup
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.host import available_memory, total_memory, usable_cores
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.collectives.base import Alone
from shardline_shards.errors import is_out_of_memory
from shardline_shards.hardware.cpu import Cpu
from shardline_shards.hardware.cuda import Cuda
from shardline_shards.worker import warm_up
from shardline_shards.worker.warm_up import WarmUp
from tests.shards.models.harness import Threads
from tests.shards.worker.harness import (
    LateDevice,
    Steps,
    TableModel,
    bounds,
    random_table,
    runner_for,
)


class Measured(Cpu):
    """Runs the largest step, as a GPU does."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens = tokens

    def spare_bytes(self, largest_step):
        largest_step()
        return self.tokens * TableModel.cache_groups[0].bytes_per_token


def warm(tokens, model=None, collectives=None, **fields):
    model = model or TableModel(random_table(1, 301))
    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    parts = Measured(tokens), collectives or Alone(), bounds(**fields)
    _, ready = warm_up.WarmUp(model, backend, *parts).run()
    allocated = [cache.block_count + 1 for cache in ready.caches]
    assert model.allocations[-1] == (allocated, bounds(**fields).max_sequence_tokens)
    return ready.block_count, ready.cost


@pytest.mark.parametrize(
    ("room", "fields", "blocks"),
    [
        (16 * 404, {}, 100),  # a quarter, with the spare block
        (16 * 41, {}, 16),  # but one whole sequence
        (16 * 11, {}, 10),  # if that fits
        (
            10**12,
            {"max_sequences": 3, "max_sequence_tokens": 17},
            6,
        ),  # and no more than can be used
        (16 * 401, {"max_cache_tokens": 16 * 400 + 15}, 400),
        (16 * 401, {"max_cache_tokens": 250, "max_sequence_tokens": 250}, 16),
        (
            16 * 9,
            {"max_cache_tokens": 16 * 10, "block_counts": [10]},
            10,
        ),  # a restart, in less memory
        (16 * 401, {"max_cache_tokens": 10**9, "max_sequences": 2}, 32),
        (16 * 401, {"max_sequences": 1, "max_sequence_tokens": 2, "max_step_tokens": 1}, 1),
    ],
)
def test_the_size_of_the_cache(room, fields, blocks):
    assert warm(room, **fields)[0] == blocks


def test_a_window_gives_way_to_the_other_layers_when_memory_is_short():
    model = TableModel(random_table(1, 301))
    model.cache_groups = CacheGroup(32, 750), CacheGroup(None, 250)
    fields = {"max_sequences": 2, "max_sequence_tokens": 16 * 1000, "max_step_tokens": 64}
    assert warm(16 * 404, model, **fields | {"max_sequence_tokens": 16 * 50})[0] == 100
    assert model.allocations[-1][0] == [101, 101]  # by default it serves the prefix cache
    assert warm(16 * 401, model, max_cache_tokens=16 * 1000, **fields)[0] == 1000
    assert model.allocations[-1][0] == [201, 1001]
    # A window needs 2 * (2 + 2) + 4 blocks and a spare, which leaves 401 - 13 * 0.75 of the room.
    assert warm(16 * 401, model, max_cache_tokens=16 * 1564, **fields)[0] == 1564
    assert model.allocations[-1][0] == [13, 1565]
    with pytest.raises(SetupError, match=f"room for a cache of {16 * 1564} tokens"):
        warm(16 * 401, model, max_cache_tokens=16 * 1565, **fields)


def hybrid():
    """A state takes as much memory as a block of keys and values."""
    model = TableModel(random_table(1, 301))
    model.cache_groups = CacheGroup(None, 1000), CacheGroup(None, 0, state_bytes=16_000)
    return model


@pytest.mark.parametrize(
    ("room", "fields", "blocks", "states"),
    [
        (800, {}, 99, 99),  # each has half of a quarter, with its spare block
        (800, {"max_sequences": 1}, 16, 64),  # what the keys cannot use, as far as it is useful
        (800, {"max_cache_tokens": 16 * 19}, 19, 179),
        (800, {"max_cache_tokens": 16 * 790}, 790, 8),  # the operator's figures come first
        (800, {"max_sequence_tokens": 16 * 790, "least_sequence_tokens": 16 * 790}, 790, 8),
        (800, {"max_sequence_tokens": 16 * 790}, 699, 99),  # but not the model's whole context
        (800, {"max_states": 9}, 189, 9),
        (800, {"max_states": 600}, 99, 600),
        (8, {"max_cache_tokens": 16 * 20, "block_counts": [20, 7]}, 20, 7),  # a restart
    ],
)
def test_states_and_keys_share_the_memory(room, fields, blocks, states):
    warm(16 * room, model := hybrid(), **fields)
    assert model.allocations[-1][0] == [blocks + 1, states + 1]


def test_states_that_cannot_fit_are_refused_by_their_flag():
    with pytest.raises(SetupError, match="--max-recurrent-states is 799"):
        warm(16 * 800, hybrid(), max_states=799)


def test_the_smallest_rank_sets_the_size():
    class Pair(Alone):
        def gather(self, x):
            return torch.stack([x, x.clamp(max=20)])

    assert warm(16 * 401, collectives=Pair())[0] == 20


def test_a_cache_that_cannot_fit_is_refused_with_both_numbers():
    with pytest.raises(SetupError, match=r"max-batch-total-tokens is 6416.* 6400 tokens"):
        warm(16 * 401, max_cache_tokens=16 * 401)
    with pytest.raises(SetupError, match="too little memory"):
        warm(-5)


def test_a_restart_finds_room_for_the_same_cache_in_a_little_less_memory(monkeypatch):
    for name in ("cache_share", "restart_margin_bytes"):
        monkeypatch.setattr(Measured, name, getattr(Cuda, name))
    room, fields = 10**6, {"max_sequences": 10**4}  # a gigabyte
    blocks, _ = warm(room, **fields)
    assert warm(room - 10**5, max_cache_tokens=16 * blocks, **fields)[0] == blocks


class Peak(TorchDispatchMode):
    """The most bytes that operations' results held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = weakref.WeakSet(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.live |= {x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)}
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self.live))
        return result


@pytest.mark.parametrize("logprobs", ["raw", "processed"])
def test_a_mixed_batch_takes_no_more_memory_than_warm_up_measures(logprobs):
    model, steps = TableModel(random_table(1, 4099)), Steps()
    steps.prompt(0, [1]).prompt(1, [1], temperature=1)
    filters = {"temperature": 1, "top_k": 9, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.9}
    for slot in range(2, 64):
        steps.prompt(slot, [1], repetition_penalty=2, logprobs=logprobs, top_n=5, **filters)
    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    with Peak() as measured:
        warm_up.WarmUp(model, backend, LateDevice(), Alone(), bounds())._largest_step()
    with Peak() as served:
        steps.run(runner_for(model, LateDevice()))
    assert 64 * 4099 * 4 < served.bytes <= measured.bytes


def test_the_largest_step_reaches_every_bound():
    model = TableModel(random_table(1, 301))
    warm(10**6, model, max_sequences=5, max_sequence_tokens=100, max_step_tokens=230)
    batch = model.batches[0]
    assert (len(batch.token_ids), len(batch.context_lengths)) == (230, 5)
    assert batch.max_context_length == 100
    assert all(batch.cache_slots[0].max() < 16 for batch in model.batches)


def test_a_restart_after_running_out_of_memory_warms_up_with_the_smaller_step():
    model = TableModel(random_table(1, 301))
    warm(10**6, model, max_step_tokens=230, withheld_tokens=130)
    assert max(len(batch.token_ids) for batch in model.batches) == 100


def test_running_out_of_memory_names_the_flag():
    class Hungry(TableModel):
        def forward(self, batch):
            return torch.empty(1 << 60, dtype=torch.uint8)

    with pytest.raises(SetupError, match="--max-batch-prefill-tokens"):
        warm(10**6, Hungry(random_table(1, 301)))

    class Crowded(TableModel):
        def allocate(self, blocks, max_positions):
            if blocks > [1]:
                raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(SetupError, match=r"1600 tokens .* --max-batch-total-tokens below"):
        warm(16 * 404, Crowded(random_table(1, 301)))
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
    assert (total_memory(tmp_path) > 10**6) == (name == "unlimited")
    assert usable_cores(tmp_path) == (8 if name == "unlimited" else 1)


def test_ranks_take_the_same_steps_whatever_their_clocks_say():
    board, barrier = [None, None], threading.Barrier(2, timeout=20)

    class Timed(WarmUp):
        def _seconds(self, *arguments):
            super()._seconds(*arguments)
            return 0.099 + 0.002 * self._collectives.rank

    def steps(rank):
        model, backend = (
            TableModel(random_table(1, 301)),
            ReferenceBackend(torch.device("cpu"), torch.float32),
        )
        Timed(model, backend, Cpu(), Threads(rank, board, barrier), bounds()).run()
        return len(model.batches)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(steps, range(2))) == [4, 4]
