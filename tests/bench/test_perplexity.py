import math

import pytest
import torch
from tokenizers import Tokenizer

from shardline_bench import perplexity
from tests.checkpoints import make_checkpoint, oracle
from tests.quantized import awq, save_quantized

TEXT = "The quick brown fox jumps over the lazy dog, and then it does so again."


def test_one_table_has_choices_and_checkpoints(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        "shardline_proto.shard_config.usable_cores", lambda: 1
    )  # threads that spin crawl under load
    plain = make_checkpoint(tmp_path / "plain", "mistral", num_hidden_layers=1)
    save_quantized(plain, tmp_path / "saved-awq", awq, tmp_path / "unpacked")
    (tmp_path / "text").write_text(TEXT)
    threads = torch.get_num_threads()
    perplexity.main(
        [
            *("--model-id", str(plain), "--text", str(tmp_path / "text"), "--speed"),
            *("--windows", "1", "--window-tokens", "48", "--choices", "int4+int8", "gptq"),
            *("--checkpoints", str(tmp_path / "saved-awq")),
            "--no-int8-activations",  # transformers rounds none
        ]
    )
    torch.set_num_threads(threads)
    lines = list(map(str.split, capsys.readouterr().out.splitlines()))
    rows, speeds = ({name: rest for name, *rest in part} for part in (lines[:-3], lines[-3:]))
    assert list(rows) == ["--quantize", "none", "int4+int8", "gptq", "saved-awq"]
    assert "not quantised" in " ".join(rows["gptq"])
    assert int(speeds["int4+int8"][0]) > 0

    ids = torch.tensor([Tokenizer.from_file(str(plain / "tokenizer.json")).encode(TEXT).ids[:48]])
    for name, folder in [("none", plain), ("saved-awq", tmp_path / "unpacked")]:
        expected = math.exp(oracle(folder)(ids, labels=ids).loss.item())
        assert float(rows[name][0]) == pytest.approx(expected, rel=2e-3)
