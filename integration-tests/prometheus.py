"""A real Prometheus: the one on the PATH, or else Debian's, unpacked without installing it."""

import json
import math
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from servers import wait_until

UNPACKED = Path(__file__).parents[1] / "build/prometheus"


def program(name):
    path = shutil.which(name) or UNPACKED / "usr/bin" / name
    if not Path(path).exists():
        with tempfile.TemporaryDirectory() as folder:
            fetch = "apt-get download prometheus || (apt-get update && apt-get download prometheus)"
            subprocess.run(fetch, shell=True, cwd=folder, check=True)
            UNPACKED.mkdir(parents=True, exist_ok=True)
            subprocess.run(["dpkg-deb", "-x", *Path(folder).glob("*.deb"), UNPACKED], check=True)
    return path


@contextmanager
def scraping(url, **labels):
    """Yield a function from a query to its values."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    target = {"targets": [url.removeprefix("http://")], "labels": labels}
    job = {"job_name": "shardline", "scrape_interval": "500ms", "static_configs": [target]}
    client = httpx.Client(base_url=f"http://{address}", trust_env=False)

    def is_ready():
        with suppress(httpx.TransportError):
            return client.get("/-/ready").is_success

    def values(query):
        answer = client.post("/api/v1/query", data={"query": query}).json()
        assert answer["status"] == "success", (query, answer)
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn")
        command = [program("prometheus"), *flags, f"--web.listen-address={address}"]
        with subprocess.Popen(command, cwd=folder) as process:
            try:
                wait_until(is_ready, what="Prometheus")
                yield values
            finally:
                process.terminate()


def are_finite(values):
    return bool(values) and all(map(math.isfinite, values))
