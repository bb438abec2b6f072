"""On a CPU, a plan is what a real start makes."""

import json
import subprocess

import pytest
from servers import BIN, Server

from tests.checkpoints import make_checkpoint


def test_weights_and_cache_are_within_5_percent(tmp_path):
    shape = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "num_hidden_layers": 8}
    folder = make_checkpoint(tmp_path, **shape, vocab_size=512, max_position_embeddings=65536)
    flags = ["--model-id", folder, "--device", "cpu", "--dtype", "float32", "--num-shard", "2"]
    made = json.loads(subprocess.check_output([BIN / "shardline", "plan", *flags, "--json"]))
    with Server(*flags) as server:
        info = server.client.get("/info").json()
    assert made["cache_tokens"] < 128 * 65536  # so it is memory that sets the size
    assert made["cache_tokens"] == pytest.approx(info["max_batch_total_tokens"], rel=0.05)
    assert [rank["weights_bytes"] for rank in made["ranks"]] == info["weight_bytes_per_shard"]
