"""Starting and stopping: however the server ends, it leaves nothing behind."""

import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from signal import SIGCONT, SIGINT, SIGKILL, SIGTERM

import pytest
from servers import BIN, Server, text_of, wait_until


@pytest.fixture
def start(tiny):
    """Starts a server, and checks afterwards that no process, file or shared memory is left."""

    @contextmanager
    def start(*flags, **options):
        shared_memory = set(Path("/dev/shm").iterdir())
        with tempfile.TemporaryDirectory() as folder:
            sockets = ("--shard-uds-path", f"{folder}/sockets")
            with Server("--model-id", tiny, *sockets, *flags, **options) as server:
                yield server
            wait_until(lambda: not server.survivors())
            assert not list(Path(folder).iterdir())
        assert set(Path("/dev/shm").iterdir()) <= shared_memory

    return start


def test_sigterm_to_every_process_finishes_what_was_accepted(start):
    with start("--max-batch-size", 1, "--json-output", "--log-level", "debug") as server:
        expected = server.stream_text("secret words", 100)
        with (
            server.paused(),
            server.open_stream("secret words", 100) as running,
            server.open_stream("secret words", 100) as queued,
        ):
            for pid in (server.process.pid, *server.survivors()):
                os.kill(pid, SIGTERM)
            wait_until(lambda: "draining" in server.client.get("/health").text)
            assert server.post_completion("Hello", 1).status_code == 503
            os.kill(server.pid("shard-0"), SIGCONT)
            assert text_of(running) == text_of(queued) == expected
        assert server.process.wait(60) == 0
    assert all(json.loads(line)["fields"]["message"] for line in server.log.splitlines())
    assert "secret" not in server.log


@pytest.mark.parametrize("grace", [1, 1000])
def test_the_timeout_or_a_second_signal_ends_the_draining(start, grace):
    with start("-g", grace) as server, server.paused(), server.open_stream("Hello", 9) as events:
        os.killpg(server.process.pid, SIGINT)
        if grace == 1:
            assert "shutting down" in next(events)["error"]["message"]
        else:
            server.wait_for_log("Draining")
            os.killpg(server.process.pid, SIGINT)
        assert server.process.wait(30) == 0


def test_with_no_restart_left_requests_fail_and_the_launcher_names_the_rank(start):
    with start("--num-shard", 2, "--max-restarts", 0) as server:
        with server.paused("shard-1"), server.open_stream("Hello", 100) as events:
            os.kill(server.pid("shard-1"), SIGKILL)
            assert "rank 1 was killed by SIGKILL" in next(events)["error"]["message"]
        assert server.process.wait(60) == 1
    assert "launcher: rank 1 was killed by SIGKILL" in server.log.splitlines()[-1]


@pytest.mark.parametrize("victim", ["launcher", "router"])
def test_the_port_opens_unready_and_a_killed_parent_takes_the_shards_along(start, victim):
    with start(wait=False) as server:
        server.wait_for_log("Started shard-0")
        with server.paused():
            health = server.client.get("/health")
            assert (health.status_code, "loading" in health.text) == (503, True)
            assert server.post_completion("Hello", 1).status_code == 503
            assert server.metrics()["tgi_queue_size"] == 0
        os.kill(server.process.pid if victim == "launcher" else server.pid("router"), SIGKILL)
        assert server.process.wait(60) != 0


def test_a_port_in_use_and_a_broken_checkpoint_are_named_without_a_traceback(smol, tiny, tmp_path):
    for file in tiny.iterdir():
        data = file.read_bytes()
        (tmp_path / file.name).write_bytes(data[:-9] if file.suffix == ".safetensors" else data)
    port = smol.client.base_url.port
    for flags, cause in (
        (f"--model-id {tiny} --port {port}", f"--port {port}: Address already in use"),
        (f"--model-id {tmp_path} --port 0", "model.safetensors"),
    ):
        command = [BIN / "shardline", "serve", *flags.split()]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert ended.returncode == 1
        assert cause in ended.stderr.splitlines()[-1] and "Traceback" not in ended.stderr
