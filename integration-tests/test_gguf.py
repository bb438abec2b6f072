"""A real server on a GGUF file."""

import os
import signal

import pytest
from servers import Server, text_of
from transformers import AutoTokenizer

from tests.checkpoints import make_checkpoint, oracle, oracle_logits
from tests.gguf_files import FAMILIES, unpacked, write_gguf

MESSAGES = [{"role": "user", "content": "Name a colour, a café and 3 cats."}]


def test_it_chats_as_the_original_does_and_keeps_to_its_bytes(tmp_path):
    folder = make_checkpoint(tmp_path / "original", "llama", **FAMILIES["llama"])
    path = write_gguf(folder, tmp_path / "m-Q4_K_M.gguf", ["Q4_K", "Q6_K", "Q5_0"])
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    model = oracle(unpacked(folder, [path], tmp_path / "unpacked"))
    expected = oracle_logits(model, ids)[-1].log_softmax(-1).topk(5).values.tolist()
    flags = ("--model-id", f"{tmp_path}:Q4_K_M", "--dtype", "float32")
    with Server(*flags, env={"TMPDIR": str(tmp_path)}) as server:
        body = {"messages": MESSAGES, "max_tokens": 1, "logprobs": True, "top_logprobs": 5}
        reply = server.client.post("/v1/chat/completions", json=body).json()
        found = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        assert reply["usage"]["prompt_tokens"] == len(ids)
        assert [each["logprob"] for each in found] == pytest.approx(expected, abs=1e-3)

        before = server.stream_text("Once", 40)
        write_gguf(folder, tmp_path / "other", ["Q2_K"]).rename(path)
        with server.paused(), server.open_stream("Once", 40) as events:
            os.kill(server.pid("shard-0"), signal.SIGKILL)
            assert text_of(events) == before
