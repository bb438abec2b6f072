"""What happens on disk after the start does not change the answers."""

import json
import os
import shutil
import signal

from safetensors.torch import load_file, save_file
from servers import Server, text_of, wait_until

from tests.checkpoints import edit_config

PROMPT, TOKENS = [5, 6, 7, 8], 200


def test_restarts_serve_the_first_bytes_or_say_that_they_are_gone(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    weights, other, same_file = folder / "model.safetensors", tmp_path / "other", tmp_path / "link"
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    save_file({name: -tensor for name, tensor in load_file(weights).items()}, other)
    os.link(weights, same_file)

    with Server("--model-id", folder, "--max-restarts", 2) as server:
        reply = server.post_completion(PROMPT, TOKENS).json()
        expected, info = reply["choices"][0]["text"], server.client.get("/info").json()
        assert reply["system_fingerprint"].endswith("-" + info["weights_fingerprint"][:12])
        assert info["sampling_defaults"] == {"top_k": 1}
        for seed in range(3):
            assert server.stream_text(PROMPT, TOKENS, temperature=None, seed=seed) == expected

        def stream_across_a_kill():
            with server.open_stream(PROMPT, TOKENS) as events:
                first = next(events)
                os.kill(server.pid("shard-0"), signal.SIGKILL)
                return [first, *events]

        edit_config(folder, rms_norm_eps=1.0)
        shutil.copy(other, folder / "new").replace(weights)
        folder.rename(tmp_path / "moved")
        shutil.rmtree(tmp_path / "moved")
        assert text_of(stream_across_a_kill()) == expected
        wait_until(lambda: "Replica 0 has restarted" in server.log)
        assert server.stream_text(PROMPT, TOKENS) == expected
        assert (
            server.client.get("/info").json()["weights_fingerprint"] == info["weights_fingerprint"]
        )

        same_file.write_bytes(other.read_bytes())
        events = stream_across_a_kill()
        assert expected.startswith(text_of(event for event in events if "error" not in event))
        assert server.process.wait(200) == 1
        assert f"{weights} was written in place" in server.log
        assert (
            "the weights were overwritten after the server started" in server.log.splitlines()[-1]
        )
