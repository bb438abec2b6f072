"""One replica, one model or one disk fails, and the rest of the server does not."""

import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP

import httpx
import pytest
from servers import BIN, SIMULATED, Server, completion, parse_metrics, text_of, wait_until


def kill_twice(server, name):
    first = server.pid(name)
    os.kill(first, SIGKILL)
    wait_until(lambda: server.pid(name) != first)
    os.kill(server.pid(name), SIGKILL)


def test_the_server_exits_only_when_nothing_can_serve(tiny, tmp_path):
    config = tmp_path / "shardline.toml"
    model = f'model-id = "{tiny}"\nmax-restarts = 1\n'
    config.write_text(f"[models.a]\n{model}num-replicas = 2\n[models.b]\n{model}num-shard = 2\n")

    def aside(model):
        return server.metrics()[f'shardline_replica_set_aside{{model="{model}",replica="0"}}']

    with Server("--config", config, command=SIMULATED) as server, ExitStack() as stack:

        def open_streams():
            streams = (server.open_stream([5], 100, model="a", seed=seed) for seed in range(8))
            return [stack.enter_context(stream) for stream in streams]

        expected = list(map(text_of, open_streams()))
        with server.paused("shard-a-1-0"):
            with server.paused("shard-a-0-0"):
                streams = open_streams()
            kill_twice(server, "shard-a-0-0")
            wait_until(lambda: aside("a"))
        assert list(map(text_of, streams)) == expected

        kill_twice(server, "shard-b-0")
        wait_until(lambda: aside("b"))
        refusal = server.post_completion([5], 1, model="b")
        assert (refusal.status_code, "b is set aside" in refusal.text) == (503, True)
        assert server.client.get("/health").status_code == 200
        assert server.client.get("/v2/models/b/ready").status_code == 400
        other_rank = server.pid("shard-b-1")
        wait_until(lambda: other_rank not in server.survivors())
        assert server.post_completion([5], 1, model="a").status_code == 200

        wait_until(lambda: not aside("a") and not aside("b"))
        assert server.post_completion([5], 1, model="b").status_code == 200
        kill_twice(server, "shard-a-1-0")
        for name in ("shard-a-0-0", "shard-b-0"):  # their earlier crashes still count
            os.kill(server.pid(name), SIGKILL)
        assert server.process.wait(60) == 1
    assert "No restart is left" in server.log.splitlines()[-1]


@pytest.mark.long
def test_a_full_socket_folder_stops_no_restart_or_is_named(tiny):
    with tempfile.TemporaryDirectory() as disk:
        mount = f'mount -t tmpfs -o size=4m,nr_inodes=64 tmpfs {disk} && exec "$@"'
        on_its_own_disk = ("unshare", "--mount", "sh", "-c", mount, "sh")
        if subprocess.run([*on_its_own_disk, "true"], capture_output=True).returncode:
            pytest.skip("mounting a tmpfs needs root")
        flags = ("--model-id", tiny, "--num-shard", 2, "--shard-uds-path", f"{disk}/sockets")
        command = (*on_its_own_disk, BIN / "shardline", "serve")
        with Server(*flags, "--max-restarts", 1, command=command) as server:
            inside = Path(f"/proc/{server.process.pid}/root{disk}")
            expected = server.stream_text([5], 50)
            with pytest.raises(OSError, match="No space"):
                (inside / "filler").write_bytes(bytes(8 << 20))
            with suppress(OSError):
                for inode in range(64):
                    (inside / str(inode)).touch()
            with server.paused(), server.open_stream([5], 50) as events:
                os.kill(server.pid("shard-0"), SIGKILL)
                assert text_of(events) == expected

            server.process.send_signal(SIGSTOP)  # while the sockets' own inodes are taken too
            for rank in range(2):
                os.kill(server.pid(f"shard-{rank}"), SIGKILL)
            for socket in list(inside.glob("sockets-*/0-*")):
                socket.unlink()
            wait_until(lambda: os.statvfs(inside).f_ffree == 2)
            for rank in range(2):
                (inside / f"taken-{rank}").touch()
            server.process.send_signal(SIGCONT)
            assert server.process.wait(60) == 1
    last = server.log.splitlines()[-1]
    assert f"{disk}/sockets-" in last and "is full" in last and "--shard-uds-path" in last


def test_output_that_nobody_reads_is_dropped_and_counted(tiny):
    command = [*SIMULATED, "--model-id", tiny, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", next(x for x in process.stderr if "Serving" in x))[0]
            next(line for line in process.stderr if "Connected" in line)
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:

                def dropped():
                    for _ in range(200):  # each is refused, and logged
                        body = completion([5], 10**6)
                        assert client.post("/v1/completions", json=body).status_code == 400
                    metrics = parse_metrics(client.get("/metrics").text)
                    return metrics["shardline_dropped_lines_total"]

                wait_until(dropped)
                assert client.post("/v1/completions", json=completion([5], 1)).status_code == 200
            next(line for line in process.stderr if "lines of output were dropped" in line)
        finally:
            process.terminate()
        assert process.wait(60) == 0
