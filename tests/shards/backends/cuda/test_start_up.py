"""What start-up decides for a GPU, with stand-ins for the driver."""

from dataclasses import replace

import pytest
import torch
from triton.runtime.jit import JITFunction

from shardline_shards.backends.cuda import flash
from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.backends.samples import LAYOUTS
from shardline_shards.collectives.base import Alone
from shardline_shards.hardware.cuda import Cuda
from shardline_shards.worker.select import fast_backend
from shardline_shards.worker.warm_up import WarmUp
from tests.shards.backends.cpu.cases import batch_of, qkv_width, random_attention
from tests.shards.backends.cuda.stand_ins import record_eagerly
from tests.shards.worker.harness import LateDevice, TableModel, bounds, random_table, shard_config

CPU, GIB = torch.device("cpu"), 1 << 30


@pytest.fixture
def launches(monkeypatch):
    """Each kernel's name and arguments. None runs."""
    launched = []

    def launch(kernel, *args, **_):
        launched.append((kernel.__name__, dict(zip(kernel.arg_names, args, strict=True))))

    monkeypatch.setattr(JITFunction, "run", launch)
    return launched


@pytest.mark.parametrize(
    ("fraction", "others", "ranks", "gibibytes"),
    [
        (1.0, 1, 1, 68),  # what is free, less the headroom
        (0.5, 1, 1, 28.5),  # half of the card, less its own 10, the context and the headroom
        (0.5, 40, 1, 28.5),  # the same when another model has the other half
        (0.5, 60, 1, 9),
        (1.0, 12, 2, 28),  # two ranks on the card
    ],
)
def test_the_memory_fraction_bounds_a_shards_own_use(
    fraction, others, ranks, gibibytes, monkeypatch
):
    driver = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": "card",
        "set_device": None,
        "empty_cache": None,
        "memory_reserved": 10 * GIB,
        "mem_get_info": ((70 - others) * GIB, 80 * GIB),
    }
    for name, answer in driver.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    caps = []
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda x, _: caps.append(x))
    assert Cuda(0, ranks, fraction).spare_bytes(lambda: None) == gibibytes * GIB
    assert caps == [pytest.approx(fraction / ranks - 0.5 / 80)]


def test_a_long_allowed_context_takes_bounded_scratch(launches):
    backend, attention = CudaBackend(CPU, torch.float16), random_attention(28, 4, 128)
    batch = replace(batch_of([([0], 0, 1)] * 48), max_context_length=2**20)  # as in a graph
    qkv = torch.zeros(48, qkv_width(attention), dtype=torch.float16)
    backend.attend(qkv, backend.cache(1, 4, 128), batch, attention)
    assert 255 << 20 < dict(launches)["decodes"]["partial_sums"].nbytes <= 256 << 20


@pytest.mark.parametrize("graphs", [(), (1,)])
@pytest.mark.parametrize("sequences", [1, 64])
def test_warm_up_launches_every_variant_that_serving_can(graphs, sequences, launches):
    """One that it missed would be compiled in the middle of somebody's request."""
    backend = CudaBackend(CPU, torch.float16, graphs, record_eagerly)
    attention, cache = random_attention(8, 8, 16), backend.cache(1, 8, 16)

    class Attending(TableModel):
        def forward(self, batch):
            qkv = torch.zeros(len(batch.positions), qkv_width(attention))
            backend.attend(qkv, cache, batch, attention)
            return super().forward(batch)

    class Probed(LateDevice):
        probe_tokens, probe_context = Cuda.probe_tokens, Cuda.probe_context

    limits = bounds(max_sequences=sequences, max_sequence_tokens=4096, max_step_tokens=2048)
    WarmUp(Attending(random_table(1, 301)), backend, Probed(), Alone(), limits).run()
    assert set(dict(launches)) == {"_store", "prompts", "list_tasks", "decodes", "merge"}


@pytest.mark.parametrize(
    ("card", "flags", "expected"),
    [
        ((8, 0), {}, (False, False)),
        ((8, 9), {}, (True, False)),
        ((9, 0), {}, (True, True)),
        ((9, 0), {"exact": True}, (True, False)),
        ((9, 0), {"fp8_activations": False}, (False, True)),
        ((10, 0), {}, (True, False)),
    ],
)
def test_which_cards_get_fp8_and_flash_attention(card, flags, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(flash, "faster_of", lambda _: "flash")
    config = shard_config(tmp_path, tmp_path, device="cuda", **flags)
    backend = fast_backend(config, CPU, torch.bfloat16)
    rounds = backend.rounds_activations_to(LAYOUTS["fp8-row"]) == torch.float8_e4m3fn
    assert (rounds, backend._attend == "flash") == expected
    assert backend.give_up(["linear"]).startswith("These operations")  # it has no FP8 matrix
