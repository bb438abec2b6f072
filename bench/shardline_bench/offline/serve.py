"""A real server under `shardline bench`. The figures go to stdout and the log to stderr.

python -m shardline_bench.offline.serve MODEL DEVICE [flags of shardline bench]
"""

import json
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import IO, Any
from urllib.request import ProxyHandler, build_opener

_SHARDLINE = (sys.executable, "-m", "shardline_launcher")
_METHOD = "--warm-up 1 --window 2 --max-windows 3 --seed 0"
# With restarts allowed, a shard could crash and no request would show it.
_SERVER = "--hostname 127.0.0.1 --max-concurrent-requests 256 --max-restarts 0 -g 0"


def main(model: str, device: str, *load: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, began = f"http://127.0.0.1:{port}", time.monotonic()
    flags = "--model-id", model, "--device", device, "--port", str(port), *_SERVER.split()
    with subprocess.Popen([*_SHARDLINE, "serve", *flags], stderr=subprocess.PIPE) as server:
        copier = Thread(target=_copy_log, args=[server.stderr])
        copier.start()
        try:
            _wait_until_ready(server, url)
            print(f"Ready after {time.monotonic() - began:.0f} s.")
            info = json.loads(_get(f"{url}/info"))
            print(f"/info: {json.dumps(info)}\n", flush=True)
            levels = _bench(url, load)
        finally:
            server.terminate()
            copier.join()
    if found := faults(info, levels):
        raise SystemExit("\n".join(found))


def faults(info: dict[str, Any], levels: list[dict[str, Any]]) -> list[str]:
    """What neither the server's status nor that of `shardline bench` would show."""
    return [
        *(f"The server is on a slow path: {reason}" for reason in info["fallbacks"]),
        *(f"Requests failed: {level['errors']}" for level in levels if level["errors"]),
    ]


def _copy_log(log: IO[bytes]) -> None:
    """A line for each request would push start-up and faults out of the report."""
    for line in log:
        if not re.search(rb'outcome="(success|dropped)"', line):
            print(line.decode(errors="replace"), end="", file=sys.stderr)


def _wait_until_ready(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        with suppress(OSError):
            _get(f"{url}/health")
            return
        time.sleep(0.2)
    raise SystemExit(f"The server ended with status {server.returncode} before it was ready.")


def _bench(url: str, load: tuple[str, ...]) -> list[dict[str, Any]]:
    with TemporaryDirectory() as scratch:
        results = Path(scratch, "results.json")
        flags = "--url", url, "--json", str(results), *_METHOD.split(), *load
        # Not `call`, which on an interrupt would kill it before it prints the levels that it has.
        with subprocess.Popen([*_SHARDLINE, "bench", *flags]) as bench:
            if status := bench.wait():
                raise SystemExit(f"shardline bench ended with status {status}.")
        return list(json.loads(results.read_bytes())["levels"])


def _get(url: str) -> bytes:
    with build_opener(ProxyHandler({})).open(url, timeout=5) as reply:
        return bytes(reply.read())


if __name__ == "__main__":
    main(*sys.argv[1:])
