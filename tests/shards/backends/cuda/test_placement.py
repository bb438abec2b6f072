"""Steps on fake device tensors. They have no values, so a step that reads one fails here too."""

from contextlib import contextmanager

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from shardline_checkpoint.config import ModelConfig
from shardline_shards.backends.cuda import mixture
from shardline_shards.backends.cuda.backend import CudaBackend
from shardline_shards.collectives.base import Alone
from shardline_shards.hardware import cuda
from shardline_shards.models.load import load_model
from shardline_shards.sampling.subset import Subset
from shardline_shards.weights.tensors import CheckpointTensors
from shardline_shards.worker.runner import Runner
from tests.checkpoints import make_checkpoint
from tests.shards.backends.cuda.stand_ins import record_eagerly
from tests.shards.worker.harness import LateMark, Steps, accelerated, bounds

# A build of torch without CUDA cannot index even a fake CUDA tensor, so another device stands in.
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "meta")
EVERYTHING = {
    "logit_bias": {3: 1.0},
    "repetition_penalty": 1.2,
    "banned_sequences": [[4], [5, 6]],
    "allowed_mask": b"\xff\xff",
    "min_new_tokens": 5,
    "end_ids": [2],
    "temperature": 0.7,
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.1,
    "typical_p": 0.9,
    "logprobs": "processed",
    "top_n": 3,
    "score_prompt": True,
}


class Crossings(TorchDispatchMode):
    """Notes each operation that has tensors both on the host and on the device."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
        if len({x.device.type for x in tensors}) > 1:
            self.seen.append(
                (str(operation), tensors[-1].device.type, (kwargs or {}).get("non_blocking"))
            )
        return result


@pytest.fixture
def launches(monkeypatch):
    """Stands in for the driver, and notes each kernel that is launched."""
    launched = []

    def launch(kernel, *args, **kwargs):
        assert all(x.device == DEVICE for x in args if isinstance(x, torch.Tensor))
        launched.append(kernel.__name__)

    def fake_weight(*args, read=CheckpointTensors.view):
        with unset_fake_temporarily():
            real = read(*args)
        return torch.empty(real.shape, dtype=real.dtype)

    monkeypatch.setattr(CheckpointTensors, "open", unset_fake_temporarily()(CheckpointTensors.open))
    monkeypatch.setattr(CheckpointTensors, "view", fake_weight)
    monkeypatch.setattr(JITFunction, "run", launch)
    monkeypatch.setattr(mixture, "_distance", lambda *_: 0)  # they have no addresses either
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: x)
    monkeypatch.setattr(cuda.Cuda, "mark", lambda _: LateMark([]))
    monkeypatch.setattr(cuda, "unpack", lambda _, like: [0] * len(like))
    return launched


@contextmanager
def fake_runner(folder):
    hardware = cuda.Cuda.__new__(cuda.Cuda)
    hardware.device = DEVICE
    backend = CudaBackend(hardware.device, torch.float16, (1, 4), record_eagerly)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        model = load_model(ModelConfig(folder=folder, dtype="float16"), backend, Alone())
        forward = accelerated(model, backend, 64, 2048)
        yield Runner(model, forward, hardware, Alone(), bounds(), backend)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "gpt_oss"])
def test_a_step_meets_the_host_only_in_uploads_and_one_copy_back(family, tmp_path, launches):
    steps = Steps(block_count=64, cache_groups=2 if family in ("gemma2", "gpt_oss") else 1)
    steps.prompt(0, [1] * 20, allowed=[4, 5], **EVERYTHING)
    steps.prompt(1, [1, 2], drafts=[3], logprobs="raw", top_n=1)
    script = [steps.prompt(2, [7], temperature=1).take(), steps.row(0).row(1).row(2).take()]
    with fake_runner(make_checkpoint(tmp_path, family)) as runner:
        for step in [*script, steps.row(2).take()]:
            with Crossings() as crossings:
                runner.launch(step)
            *uploads, last = crossings.seen
            assert set(uploads) == {("aten._to_copy.default", DEVICE.type, True)}
            assert last == ("aten._to_copy.default", "cpu", True)
    of_experts = {"_product", "_route", "_sort_choices", "_grouped_product", "_add_terms"}
    assert set(launches) == (of_experts if family == "gpt_oss" else set()) | {
        "_add_norm",
        "_activate",
        "_store",
        "list_tasks",
        "decodes",
        "merge",
        "prompts",
        "_softmax",
        "_total",
        "_threshold",
    }


def test_a_forgotten_upload_would_be_noticed(tmp_path, launches, monkeypatch):
    monkeypatch.setattr(Subset, "column", lambda rows, values: torch.ones(len(rows.indices), 1))
    with (
        fake_runner(make_checkpoint(tmp_path)) as runner,
        pytest.raises(RuntimeError, match=r"two different devices|same device"),
    ):
        runner.launch(Steps(block_count=64).prompt(0, [1], temperature=1).take())
