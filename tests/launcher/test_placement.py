import json
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest

from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.hub import Checkpoint
from shardline_launcher.cli import shardline_parser
from shardline_launcher.config import hardware, models
from shardline_launcher.config.fit import Fit, check_fit
from shardline_launcher.config.hardware import Gpu, Placement, installed_gpus, place
from shardline_launcher.config.parsing import read_flags
from shardline_launcher.processes.run_folder import LOCK, run_folder
from shardline_proto.flags import ShardFlags
from tests.checkpoints import make_checkpoint
from tests.router.scheduling.pretend import limits
from tests.shards.models.harness import Group

FOUR = {str(index): Gpu(f"GPU-{index}abc", "H100", 80 << 30) for index in range(4)}
LLAMA_3_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}


def placed(environment, **flags):
    with patch.multiple(hardware, installed_gpus=lambda: FOUR, check_driver=lambda _: None):
        return place(ShardFlags(device="cuda", **flags), environment)


def test_gpus_are_read_from_nvidia_smi(tmp_path, monkeypatch):
    script = tmp_path / "nvidia-smi"
    script.write_text("#!/bin/sh\necho '0, GPU-a1, 81559, NVIDIA H100'\necho '1, GPU-b2, [N/A], X'")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert installed_gpus() == {
        "0": Gpu("GPU-a1", "NVIDIA H100", 81559 << 20),
        "1": Gpu("GPU-b2", "X", None),
    }
    script.unlink()
    monkeypatch.setattr(hardware, "DEVICE_FILES", tmp_path)
    assert installed_gpus() == {}


@pytest.mark.parametrize("program", [None, "echo Driver/library version mismatch; exit 18"])
def test_a_gpu_that_cannot_be_asked_is_an_error_unless_it_is_unwanted(
    tmp_path, monkeypatch, program
):
    (tmp_path / "nvidia0").touch()
    if program:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{program}")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(hardware, "DEVICE_FILES", tmp_path)
    cause = "version mismatch" if program else "No such file"
    with pytest.raises(SetupError, match=f"nvidia0 is a GPU.*{cause}.*--device cpu"):
        place(ShardFlags(), {})
    assert place(ShardFlags(device="cpu"), {}).device == "cpu"
    assert place(ShardFlags(), {"CUDA_VISIBLE_DEVICES": ""}).device == "cpu"


def test_a_driver_that_is_too_old_for_torch_is_an_error(tmp_path):
    source = 'extern "C" int cuDriverGetVersion(int* v) { *v = 12040; return 0; }'
    build = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    code = f"from {hardware.__name__} import check_driver as c; c('12.8'); print('fine'); c('13.0')"
    environment = {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout == b"fine\n"
    assert b"built for CUDA 13.0, and the driver supports 12.4" in done.stderr


@pytest.mark.parametrize(
    ("environment", "flags", "shards"),
    [
        ({}, {}, 1),
        ({"CUDA_VISIBLE_DEVICES": "0,2,3"}, {}, 3),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1,GPU-3a"}, {}, 2),
        ({"CUDA_VISIBLE_DEVICES": "0,-1,1"}, {}, 1),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, {}, 4),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, {"sharded": False}, 1),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, {"sharded": False, "num_shard": 2}, 2),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, {"num_replicas": 2}, 2),
    ],
)
def test_the_shard_count_follows_tgis_rules(environment, flags, shards):
    assert placed(environment, **flags).world_size == shards


def test_each_replica_gets_its_own_gpus():
    placement = placed({"CUDA_VISIBLE_DEVICES": "3,2,1,0"}, num_replicas=2)
    assert [[gpu.id for gpu in placement.gpus_of(i)] for i in (0, 1)] == [["3", "2"], ["1", "0"]]


def test_more_shards_than_gpus_are_refused_with_both_numbers():
    with pytest.raises(SetupError, match=r"^8 shards .* 4 are visible"):
        placed({}, num_shard=8)


def test_a_model_that_cannot_fit_is_refused_with_what_would(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_70B))  # and no weights

    def check(world_size, **options):
        placement = Placement("cuda", world_size, 1, tuple(FOUR.values()))
        check_fit(
            Fit(ModelConfig(folder=tmp_path, **options), placement, ShardFlags(), limits(), 8192, 0)
        )

    # 70.6 billion weights of 2 bytes, 2.5 GiB of cache, and a few GiB to work in.
    advice = r"need 13[6-9]\.\d GiB .* 80.0 GiB.* --num-shard 2 or with --quantize int8\."
    with pytest.raises(SetupError, match=advice):
        check(1)
    check(2)
    check(1, quantize="bitsandbytes-nf4")


def test_an_8_bit_cache_is_advised_where_it_would_fit(tmp_path):
    def check(**options):  # 66 GiB of weights on each GPU, and 16 GiB of cache in 16 bits
        placement = Placement("cuda", 2, 1, tuple(FOUR.values()))
        model = ModelConfig(folder=tmp_path, **options)
        check_fit(Fit(model, placement, ShardFlags(), limits(), 104_000, 0))

    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_70B))
    with pytest.raises(SetupError, match="or with --kv-cache-dtype fp8_e4m3fn"):
        check()
    check(kv_cache_dtype="fp8_e4m3fn")


def test_a_window_needs_only_what_a_full_batch_holds(tmp_path):
    def check(**config):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_70B | config))
        placement, few = Placement("cuda", 2, 1, tuple(FOUR.values())), limits(max_batch_size=4)
        check_fit(Fit(ModelConfig(folder=tmp_path), placement, ShardFlags(), few, 1 << 20, 0))

    with pytest.raises(SetupError, match="a cache of 1048576 tokens"):
        check()
    check(model_type="mistral", sliding_window=4096)


@pytest.fixture
def start_70b(tmp_path, monkeypatch):
    """131.4 GiB of weights in 16 bits, 100.6 in fixed point, and 0.3 for 1,000 tokens of cache."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_70B))
    checkpoint = Checkpoint(tmp_path)
    monkeypatch.setattr(models, "locate", lambda *_: checkpoint)

    def start(gibibytes, line="", **placement):
        monkeypatch.setattr(models, "total_memory", lambda: gibibytes << 30)
        arguments = shardline_parser().parse_args(["serve", "--device", "cpu", *line.split()])
        flags = read_flags(arguments, {})
        models.settle_model(flags, replace(place(flags.shards, {}), **placement), None)

    return start


@pytest.mark.parametrize(
    ("least", "line", "placement"),
    [
        (101, "", {}),
        (132, "--backend reference", {}),
        (132, "--dtype float16", {}),
        (202, "--num-replicas 2", {}),
        (132, "--max-batch-total-tokens 100000", {}),
        (104, "--max-batch-total-tokens 100000 --max-batch-size 1", {}),  # which fills 8,192
        (26, "", {"world_size": 4, "ranks_here": range(3, 4)}),
        (76, "", {"world_size": 4, "ranks_here": range(3)}),
    ],
)
def test_a_host_needs_memory_for_what_it_will_hold(start_70b, least, line, placement):
    start_70b(least, line, **placement)
    with pytest.raises(SetupError, match=r"on this host, .* give --skip-memory-check"):
        start_70b(least - 1, line, **placement)
    start_70b(1, f"{line} --skip-memory-check", **placement)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("quantize", [None, "bitsandbytes", "bitsandbytes-nf4"])
def test_the_estimate_is_what_the_cpu_backend_holds(tmp_path, ranks, quantize):
    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "vocab_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    folder = make_checkpoint(tmp_path, **shape, **heads)
    group = Group(folder, ranks, "cpu", "bfloat16", quantize=quantize)
    config = ModelConfig(folder=folder, dtype="bfloat16", quantize=quantize)
    if not group.backends[0]._kernels.has_fixed_point:
        pytest.skip("the estimate is for vector kernels")
    facts = describe_model(config, ranks, cpu_backend=True)
    assert facts.weight_bytes == tuple(model.weight_bytes for model in group.models)


def test_run_folders_are_private_and_only_abandoned_ones_are_swept(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    for name in ("s-abandoned", "s-unrelated"):
        (root / name).mkdir()
    (root / "s-abandoned" / LOCK).touch()
    with run_folder(root / "s") as first, run_folder(root / "s") as second:
        assert set(root.iterdir()) == {first, second, root / "s-unrelated"}
        assert first.stat().st_mode & 0o777 == 0o700
    assert list(root.iterdir()) == [root / "s-unrelated"]
