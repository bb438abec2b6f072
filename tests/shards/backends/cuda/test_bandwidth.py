import pytest
import torch

from shardline_bench import bandwidth, targets
from shardline_bench.direct import DirectShard
from shardline_bench.random_llama import write_random_llama

SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 100_000,
}


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_benchmark_counts_the_bytes_that_a_step_reads(kind, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: kind == "cuda")
    monkeypatch.setattr(bandwidth, "_LLAMA_3_8B", SHAPE)
    run = DirectShard.run
    monkeypatch.setattr(DirectShard, "run", lambda *arguments: run(*arguments) * 0 + 0.002)
    flags = "--batch-sizes 3 --context 20 --steps 2 --bandwidth 100 --dtype float32"
    bandwidth.main(flags.split())
    lines = capsys.readouterr().out.splitlines()
    assert f"{kind} backend" in lines[0]
    # The head has 51.2 MB, the layers 1.18 and the cache 0.08. The embedding does not count.
    assert lines[-1].split() == ["3", "1.00", "3000", "52.5", "52%"]


def test_throughput_counts_replies_over_the_time_of_both_phases(tmp_path, monkeypatch, capsys):
    run = DirectShard.run
    monkeypatch.setattr(DirectShard, "run", lambda *arguments: run(*arguments) * 0 + 0.01)
    targets.throughput(write_random_llama(tmp_path, SHAPE | {"vocab_size": 300}), 10, 5)
    assert capsys.readouterr().out.splitlines()[-1].startswith("2500 tokens/s: 16% of the target")


def test_the_steps_of_the_check_for_waits_run(monkeypatch, capsys):
    modes = []
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(targets, "GPT_OSS", targets.GPT_OSS | SHAPE | {"vocab_size": 300})
    targets.synchronisation()
    assert modes == ["error", "default"] * 5
