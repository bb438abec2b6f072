"""A tiny model through the CUDA backend's own code, against the reference backend."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from shardline_checkpoint.config import ModelConfig
from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.backends.cuda.graphs import RecordedSteps
from shardline_shards.backends.reference import ReferenceBackend
from shardline_shards.collectives.base import Alone
from shardline_shards.collectives.distributed import Distributed
from shardline_shards.collectives.ranks import Ranks
from shardline_shards.hardware.cpu import Cpu
from shardline_shards.hardware.cuda import Cuda
from shardline_shards.models.load import load_model
from shardline_shards.worker.runner import Runner
from shardline_shards.worker.shard import Shard
from tests.checkpoints import make_checkpoint
from tests.shards.backends.cuda.stand_ins import record_eagerly
from tests.shards.worker.harness import LateDevice, Steps, accelerated, bounds, shard_config

BLOCKS = 16
BOUNDS = bounds(max_sequences=4, max_sequence_tokens=64, max_cache_tokens=16 * BLOCKS)
SAMPLED = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 3}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    families = "llama", "gemma3_text"
    return {name: make_checkpoint(tmp_path_factory.mktemp(name), name) for name in families}


def script(cache_groups):
    """Prompts in chunks, a mixed step, then three rows decoding across the edge of a block."""
    steps = Steps(BLOCKS, cache_groups)
    steps.join(0, range(40, 70), logprobs="raw").row(0, 20, samples=0)
    yield steps.prompt(1, [5, 6, 7], logprobs="processed", **SAMPLED).take()
    yield steps.row(0, 10).row(1).prompt(2, [9], logprobs="raw").take()
    for _ in range(3):
        yield steps.row(0).row(1).row(2).take()
    yield steps.row(2).take()


def generate(runner):
    """Each step is launched before the result of the one before it is read."""
    steps = script(len(runner._model.cache_groups))
    results = [launched.result() for launched in [runner.launch(step) for step in steps]]
    ids = [id for result in results for id in result.token_ids]
    return ids, [logprob for result in results for logprob in result.logprobs]


@torch.inference_mode()
def generate_on(folder, backend, hardware, collectives, **flags):
    model = load_model(ModelConfig(folder=folder, dtype="float32", **flags), backend, collectives)
    forward = accelerated(model, backend, BLOCKS, 64)
    return generate(Runner(model, forward, hardware, collectives, BOUNDS, backend))


def assert_as_reference(folder, found, **flags):
    reference = ReferenceBackend(torch.device("cpu"), torch.float32)
    ids, logprobs = generate_on(folder, reference, Cpu(), Alone(), **flags)
    assert len(ids) == 14
    assert found[0] == ids
    assert found[1] == pytest.approx(logprobs, abs=1e-4)


def hardware_for(device):
    return Cuda(0, 1, 1.0) if device.type == "cuda" else LateDevice()


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_one_rank(device, folders, family):
    record = None if device.type == "cuda" else record_eagerly
    backend = CudaBackend(device, torch.float32, (1, 4, 16), record)
    found = generate_on(folders[family], backend, hardware_for(device), Alone())
    assert_as_reference(folders[family], found)


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3"])
@torch.inference_mode()
def test_states_latents_and_experts_in_a_padded_step_with_drafts(device, tmp_path, family):
    config = ModelConfig(folder=make_checkpoint(tmp_path, family), dtype="float32")

    def logprobs(backend, hardware):
        model = load_model(config, backend, Alone())
        forward = accelerated(model, backend, BLOCKS, 64)
        runner = Runner(model, forward, hardware, Alone(), BOUNDS, backend)
        steps = Steps(BLOCKS, 1, model.cache_groups[-1].recurrent)
        return steps.prompt(0, [5, 6], drafts=[7], logprobs="raw").run(runner).logprobs

    record = None if device.type == "cuda" else record_eagerly
    found = logprobs(CudaBackend(device, torch.float32, (4,), record), hardware_for(device))
    expected = logprobs(ReferenceBackend(torch.device("cpu"), torch.float32), Cpu())
    assert found == pytest.approx(expected, abs=1e-4)


def test_packed_weights_and_a_packed_table(device, folders):
    record = None if device.type == "cuda" else record_eagerly
    backend, folder = CudaBackend(device, torch.float32, (1, 4), record), folders["gemma3_text"]
    flags = {"quantize": "fp8", "quantize_head": "int8"}
    found = generate_on(folder, backend, hardware_for(device), Alone(), **flags)
    assert_as_reference(folder, found, **flags)


def test_two_ranks_over_gloo(device, folders):
    store = dist.HashStore()

    def rank(index):
        backend, group = CudaBackend(device, torch.float32), Distributed.gloo(store, index, 2, 300)
        return generate_on(folders["llama"], backend, hardware_for(device), group)

    with ThreadPoolExecutor(2) as pool:
        found, _ = pool.map(rank, range(2))
    assert_as_reference(folders["llama"], found)


@pytest.mark.gpu
def test_nccl_collectives_are_captured(gpu, folders):
    """A group of one, whose collectives are called all the same."""
    hardware = Cuda(0, 1, 1.0)
    group = Distributed.nccl(dist.HashStore(), 0, 1, 300, gpu)

    @torch.inference_mode()
    def serve():
        backend = CudaBackend(gpu, torch.float32, (1, 4, 16))
        model = load_model(ModelConfig(folder=folders["llama"], dtype="float32"), backend, group)
        runner, ready = Shard(model, backend, hardware, Ranks(group)).start(BOUNDS)
        assert ready.collectives == "nccl"
        assert isinstance(runner._forward, RecordedSteps)
        return generate(runner)

    found = serve()
    gc.collect()  # NCCL cannot end while a graph holds its work
    dist.destroy_process_group()
    assert_as_reference(folders["llama"], found)


@pytest.mark.gpu
@torch.inference_mode()
def test_a_shard_starts_with_no_fallback_and_launches_without_waiting(gpu, folders, tmp_path):
    config = shard_config(folders["llama"], tmp_path, device="cuda", backend="auto")
    runner, ready = Shard.load(config).start(BOUNDS)
    assert (ready.backend, ready.asynchronous, ready.fallbacks) == ("cuda", True, [])
    assert_as_reference(folders["llama"], generate(runner))
    for step in script(1):
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            runner.launch(step)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@torch.inference_mode()
def test_the_cache_takes_the_allowed_memory(gpu, folders, tmp_path):
    fields = {"device": "cuda", "backend": "auto", "cuda_memory_fraction": 0.5}
    shard = Shard.load(shard_config(folders["llama"], tmp_path, dtype="float16", **fields))
    shard.start(bounds(max_sequences=1_000_000, max_sequence_tokens=512))
    free, total = torch.cuda.mem_get_info()
    assert total / 2 - (2 << 30) < total - free <= total / 2
