"""Run Shardline and its peers in alternation, and print the ratios of their speeds.

A peer is the URL of a running server, or a command that is started afresh for each workload, with
{port}, {workload} and {clients} filled in. Flags after `--` go to `shardline serve`.
"""

import argparse
import json
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from statistics import median
from urllib.request import ProxyHandler, build_opener

from shardline_bench.limits import Machine, ModelSize, Work
from shardline_bench.load import Measurement, measure
from shardline_bench.traffic.sample import LoadError
from shardline_bench.workloads import WORKLOADS, Workload
from shardline_checkpoint.config import ModelConfig
from shardline_checkpoint.hub import locate

_ROW = "{:<9} {:<12} {:>9} {:>6} {:>13} {:>15} {:>10} {:>6}"
_HEADINGS = ("workload", "server", "tokens/s", "ratio", "first token", "longest pause")


def main(arguments: Sequence[str]) -> None:
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    options = _parser().parse_args(arguments[:cut])
    serve = [sys.executable, "-m", "shardline_launcher", "serve", *arguments[cut + 1 :]]
    machine = Machine()
    with _started([*serve, "--port", "{port}"]) as url:
        size = _served_size(url)
        print(_ROW.format(*_HEADINGS, "bandwidth", "FLOP"))
        seen: list[Work] = []
        for name in options.workloads:
            workload = WORKLOADS[name]
            if options.brief:
                workload = replace(workload, requests=workload.clients)
            runs, limits = _alternate(url, options.peer, workload, options.runs, machine)
            work = size.least_work(workload) if size else None
            print("\n".join(report(name, runs, limits, work)), flush=True)
            seen += limits
    print(
        f"\nMedians of {options.runs} runs. A ratio is Shardline's speed over the peer's."
        f"\nThe limits of {machine.cores} cores with {machine.instruction_set}: "
        f"{median(limit.bytes_read for limit in seen) / 1e9:.0f} GB/s and "
        f"{median(limit.operations for limit in seen) / 1e9:.0f} GFLOP/s."
    )


def report(
    workload: str, runs: dict[str, list[Measurement]], limits: list[Work], work: Work | None
) -> Iterator[str]:
    """A row for each server. Ratios and shares pair each run with what was measured beside it."""
    ours = runs["shardline"]
    for server, theirs in runs.items():
        ratio = median(b.seconds / a.seconds for a, b in zip(ours, theirs, strict=True))
        shares = ["", ""]
        if theirs is ours and work:
            paired = [(run.seconds, top) for run, top in zip(ours, limits, strict=True)]
            reading = median(work.bytes_read / top.bytes_read / took for took, top in paired)
            arithmetic = median(work.operations / top.operations / took for took, top in paired)
            shares = [f"{reading:.0%}", f"{arithmetic:.0%}"]
        yield _ROW.format(
            workload,
            server,
            f"{median(run.tokens_per_second for run in theirs):.1f}",
            "" if theirs is ours else f"{ratio:.2f}",
            f"{median(run.first_token_seconds for run in theirs) * 1e3:.0f} ms",
            f"{median(run.longest_pause_seconds for run in theirs) * 1e3:.0f} ms",
            *shares,
        ).rstrip()


def _alternate(
    url: str, peers: list[tuple[str, str]], workload: Workload, count: int, machine: Machine
) -> tuple[dict[str, list[Measurement]], list[Work]]:
    with ExitStack() as stack:
        urls = {"shardline": url}
        for name, peer in peers:
            command = peer.replace("{workload}", workload.name)
            command = command.replace("{clients}", str(workload.clients))
            running = peer.startswith(("http://", "https://"))
            server = nullcontext(peer.rstrip("/")) if running else _started(shlex.split(command))
            urls[name] = stack.enter_context(server)
        runs: dict[str, list[Measurement]] = {name: [] for name in urls}
        limits = []
        for _ in range(count):
            limits.append(machine.limits())
            for name, address in urls.items():
                runs[name].append(measure(address, workload))
    return runs, limits


@contextmanager
def _started(command: list[str]) -> Iterator[str]:
    """The URL of a server on a free loopback port, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, command = f"http://127.0.0.1:{port}", [w.replace("{port}", str(port)) for w in command]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as child,
    ):
        try:
            while not _healthy(url):
                if child.poll() is not None:
                    log.seek(0)
                    tail = log.read()[-2000:].decode(errors="replace")
                    raise LoadError(f"{shlex.join(command)} ended before it was ready:\n{tail}")
                time.sleep(0.1)
            yield url
        finally:
            child.terminate()


def _healthy(url: str) -> bool:
    with suppress(OSError):
        _get(f"{url}/health")
        return True
    return False


def _get(url: str) -> bytes:
    with build_opener(ProxyHandler({})).open(url, timeout=60) as reply:
        return bytes(reply.read())


def _served_size(url: str) -> ModelSize | None:
    """None unless the model runs on the CPUs, whose limits are the ones measured."""
    info = json.loads(_get(f"{url}/info"))
    if info["model_device_type"] != "cpu":
        return None
    folder = locate(info["model_id"], info["model_sha"], None).folder
    dtype = info["model_dtype"].removeprefix("torch.")
    model = ModelConfig(folder=folder, dtype=dtype, quantize=info["quantize"])
    return ModelSize.of(model, sum(info["weight_bytes_per_shard"]))


def _peer(text: str) -> tuple[str, str]:
    name, _, peer = text.partition("=")
    if not peer or name == "shardline" or not (peer.startswith("http") or "{port}" in peer):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=URL or NAME=COMMAND with {{port}}, under a name of its own"
        )
    return name, peer


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m shardline_bench.compare", description=__doc__)
    parser.add_argument("--peer", type=_peer, action="append", default=[], metavar="NAME=PEER")
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=[n for n in WORKLOADS if n != "long"]
    )
    parser.add_argument(
        "--brief", action="store_true", help="One request a client, for large models"
    )
    parser.add_argument("--runs", type=int, choices=range(1, 100), default=3, metavar="COUNT")
    return parser


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (LoadError, FileNotFoundError) as error:
        sys.exit(str(error))
