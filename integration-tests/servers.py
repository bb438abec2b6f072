"""Starts real servers, and watches them from outside as an operator would."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BIN = Path(sys.executable).parent
SIMULATED = (sys.executable, "-m", "shardline_bench.router.simulated_server")


def wait_until(condition, timeout=120, what=None):
    """The first true value of `condition()`. The timeout only keeps a broken test from hanging."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.02)
    return value


def parse_metrics(text):
    """Series to value. prometheus-client's parser would add `_total` to TGI's counters."""
    lines = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {series: float(value) for series, value in lines}


def completion(prompt, tokens, **fields):
    return {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True} | fields


def text_of(events):
    events = list(events)
    assert not [event for event in events if "error" in event]
    return "".join(event["choices"][0]["text"] for event in events)


class Server:
    def __init__(self, *flags, command=(BIN / "shardline", "serve"), env=None, wait=True, cwd=None):
        self._command = [*map(str, command), "--port", "0", *map(str, flags)]
        self._env = {**os.environ, **(env or {})}
        self._wait = wait
        self._cwd = cwd

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")
        self.process = subprocess.Popen(
            self._command,
            env=self._env,
            cwd=self._cwd,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            self.host, port = self.wait_for_log(r"Serving .* at http://([\d.]+):(\d+)").groups()
            self.url = f"http://127.0.0.1:{port}"
            self.client = httpx.Client(
                base_url=self.url, timeout=300, trust_env=False, limits=httpx.Limits()
            )
            if self._wait:
                self.wait_for_log("Connected")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for _ in range(2):
            if self.process.poll() is None:
                self.process.send_signal(signal.SIGTERM)
                try:
                    self.process.wait(10)
                except subprocess.TimeoutExpired:
                    continue
        self.process.kill()
        self.process.wait()
        if any(error):
            print(self.log[-8000:])

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_for_log(self, pattern):
        def found():
            running = self.process.poll() is None
            match = re.search(pattern, self.log)
            assert match or running, f"the server exited:\n{self.log[-8000:]}"
            return match

        return wait_until(found, timeout=400, what=f"{pattern!r} in the log")

    def metrics(self):
        return parse_metrics(self.client.get("/metrics").text)

    def wait_for_metrics(self, **expected):
        wait_until(lambda: expected.items() <= self.metrics().items(), what=expected)

    def pid(self, name):
        """The latest process of that name: "router", "shard-0" and so on."""
        return int(re.findall(rf"Started {name}, process (\d+)", self.log)[-1])

    @contextmanager
    def paused(self, name="shard-0"):
        """No step ends meanwhile, so a test can line requests up without racing them."""
        pid = self.pid(name)
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    def resume(self, name):
        os.kill(self.pid(name), signal.SIGCONT)

    def post_completion(self, prompt, tokens, **fields):
        """Greedy and of exactly that length, unless `fields` say otherwise."""
        return self.client.post("/v1/completions", json=completion(prompt, tokens, **fields))

    @contextmanager
    def open_stream(self, prompt, tokens, **fields):
        """Yield an iterator over the stream's events."""
        body = completion(prompt, tokens, stream=True, **fields)
        with self.client.stream("POST", "/v1/completions", json=body) as reply:
            assert reply.status_code == 200, reply.read()
            lines = reply.iter_lines()
            yield (json.loads(line[6:]) for line in lines if line.startswith("data: {"))

    def stream_text(self, prompt, tokens, **fields):
        with self.open_stream(prompt, tokens, **fields) as events:
            return text_of(events)

    def survivors(self):
        """The processes that it has ever started and that still run."""
        pids = map(int, re.findall(r"Started \S+, process (\d+)", self.log))
        return [pid for pid in pids if runs(pid)]


def runs(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
