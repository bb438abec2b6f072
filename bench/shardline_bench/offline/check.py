"""Installs Shardline from the kit, checks it on this machine, and writes one report."""

import argparse
import os
import platform
import resource
import shutil
import signal
import sys
import time
import venv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from shardline_bench.offline import KIT, SOURCE, report
from shardline_bench.offline.steps import PASSED, Outcome, Step, run_all

_VENV = SOURCE / ".venv-offline"
_PYTHON = _VENV / "bin/python"
_PIP = (_PYTHON, "-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir")
# --ignore-installed keeps pip's hands off the machine's copy of a package.
_INSTALL = (*_PIP, "install", "--no-index", "--no-deps", "--ignore-installed", "--no-compile")
_BUILD = (*_INSTALL, "--no-build-isolation", SOURCE)
_TORCH_ON_THE_GPU = (
    "import torch; x = torch.ones(1, device='cuda'); "
    "print(torch.__version__, torch.cuda.get_device_properties(x.device))"
)
# For each of random_llama's shapes: the flags of `shardline bench`, and of the two benchmarks.
_LOADS = {
    "llama-3-8b": (
        "--concurrency 1,16,128 --prompt-tokens 512 --max-tokens 128",
        "--batch-sizes 1 8 32 128 256",
        "--sequences 384 --tokens 1000",
    ),
    "small": (
        "--concurrency 1,8 --prompt-tokens 64 --max-tokens 16",
        "--batch-sizes 1 8 --context 64 --steps 16",
        "--sequences 8 --tokens 32",
    ),
}
# A failure is printed at once, since a run that is cut short has no summary.
_PYTEST = (
    "-m pytest -m gpu -p pytest_instafail -p pytest_timeout -p xdist.plugin -p no:cacheprovider "
    "--instafail --tb=short --continue-on-collection-errors"
)
_CHECKS = ("doctor", "tests", "serve", "bandwidth", "targets")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    deadline = time.monotonic() + options.seconds
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)  # so that the running step is ended
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a shard's core would fill the disk
    heading, outcomes = _heading(options), list[Outcome]()
    with suppress(KeyboardInterrupt), TemporaryDirectory() as scratch:
        steps = [*_installation(options.device), *_checks(options, f"{scratch}/model")]
        try:
            options.report.write_text(report.render(heading, steps, outcomes), encoding="utf-8")
        except OSError as error:
            raise SystemExit(f"Cannot write {options.report}: {error.strerror}") from None
        _make_venv()
        for outcome in run_all(steps, deadline, _environment(scratch, options.device), SOURCE):
            outcomes.append(outcome)
            print(f"{outcome.step.name}: {outcome.verdict}", flush=True)
            options.report.write_text(report.render(heading, steps, outcomes), encoding="utf-8")
    print(f"\n{report.summary(heading, steps, outcomes)}\n\nThe report is {options.report}.")
    return int([outcome.verdict for outcome in outcomes] != [PASSED] * len(steps))


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Exit status: 1 if a step fails.")
    add, device = parser.add_argument, "cuda" if shutil.which("nvidia-smi") else "cpu"
    add("--report", type=Path, default=SOURCE / "offline-report.md", help="%(default)s")
    add("--seconds", type=int, default=470, help="for all the steps: %(default)s")
    add("--device", choices=("cuda", "cpu"), default=device, help="cuda, if nvidia-smi is here")
    add("--shape", choices=_LOADS, help="of the random model; by default small on a CPU")
    add(
        "--only",
        choices=_CHECKS,
        nargs="*",
        default=_CHECKS[:-1],
        help="by default all but targets, which need the time of a run; with no name, just install",
    )
    options = parser.parse_args(argv)
    options.shape = options.shape or ("llama-3-8b" if options.device == "cuda" else "small")
    if not any(KIT.glob("core/*.whl")):
        parser.error(f"{KIT} has no wheels: run `make offline-kit` where there is a network")
    if Path(sys.prefix).resolve() == _VENV:
        parser.error(f"run this with the machine's own Python, since it replaces {_VENV}")
    return options


def _heading(options: argparse.Namespace) -> str:
    device = "For the GPU" if options.device == "cuda" else "For the CPU alone"
    return (
        f"{device}, with {options.shape} shapes. {datetime.now(UTC):%Y-%m-%d %H:%M} UTC, "
        f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} cores."
    )


def _make_venv() -> None:
    """Its own packages come first, then this interpreter's. pip can run from its wheel.

    `system_site_packages` would miss those where this interpreter is itself in a venv.
    """
    venv.create(_VENV, clear=True, symlinks=True)
    (site,) = _VENV.glob("lib/python*/site-packages")
    launching = (SOURCE / "bench", SOURCE / "deploy/offline")
    folders = [*KIT.glob("core/pip-*.whl"), *(Path(entry).resolve() for entry in sys.path)]
    (site / "machine.pth").write_text("".join(f"{f}\n" for f in folders if f not in launching))


def _environment(scratch: str, device: str) -> dict[str, str]:
    unwanted = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    tools = (_VENV / "bin", Path(sys.executable).parent, os.environ.get("PATH", os.defpath))
    return {name: value for name, value in os.environ.items() if name not in unwanted} | {
        "PATH": os.pathsep.join(map(str, tools)),
        "PIP_CONFIG_FILE": os.devnull,
        "HF_HUB_OFFLINE": "1",
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        # Every step imports torch. Its bytecode is kept, but not among the machine's packages.
        "PYTHONPYCACHEPREFIX": f"{scratch}/bytecode",
        "TMPDIR": scratch,  # a step that is killed leaves its files
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        **({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
    }


def _installation(device: str) -> Iterator[Step]:
    """The C++ kernels come apart, since a GPU serves without them if they do not build."""
    if device == "cuda":
        yield Step("card", 20, ["nvidia-smi"])
    yield Step("wheels", 70, [*_INSTALL, "--quiet", *sorted(KIT.glob("*/*.whl"))])
    yield Step("install", 50, [*_BUILD, "--quiet", "-Cwheel.cmake=false"])
    yield Step("versions", 20, [_PYTHON, "-m", "shardline_bench.offline.versions"], ("install",))
    # The first setting outranks pyproject.toml's retry without kernels, so a failure shows. Without
    # the second, a clock that is behind the files' dates makes ninja loop.
    settings = "-Cwheel.cmake=true", "-Ccmake.define.CMAKE_SUPPRESS_REGENERATION=ON"
    yield Step("C++ kernels", 160, [*_BUILD, "--verbose", *settings], ("install",))
    if device == "cuda":
        yield Step("torch", 90, [_PYTHON, "-c", _TORCH_ON_THE_GPU])


def _checks(options: argparse.Namespace, model: str) -> Iterator[Step]:
    module, (load, batches, replies) = (str(_PYTHON), "-m"), _LOADS[options.shape]
    tuned = f"{options.device} backend"  # both tools also succeed on another device
    if "doctor" in options.only:
        yield Step("doctor", 140, [_VENV / "bin/shardline", "doctor"], ("install",), tuned)
    if "tests" in options.only:
        yield from _gpu_tests(options.device)
    if {"serve", "bandwidth", "targets"} & {*options.only}:
        writing = [*module, "shardline_bench.random_llama", options.shape, model]
        yield Step("weights", 60, writing, ("install",))
    if "serve" in options.only:
        serving = [*module, "shardline_bench.offline.serve", model, options.device, *load.split()]
        yield Step("serve", 130, serving, ("weights",))
    measuring = [*module, "shardline_bench.bandwidth", "--model-id", model, *batches.split()]
    if {"bandwidth", "targets"} & {*options.only}:
        yield Step("bandwidth", 70, measuring, ("weights",), tuned)
    if "targets" in options.only:
        targets = [*module, "shardline_bench.targets"]
        if options.device == "cuda":
            yield Step("no waits", 60, [*targets, "synchronisation"], ("install",), tuned)
        yield Step("bandwidth under --exact", 90, [*measuring, "--exact"], ("weights",), tuned)
        throughput = [*targets, "throughput", model, *replies.split()]
        yield Step("FP8 throughput", 150, throughput, ("weights",), tuned)


def _gpu_tests(device: str) -> Iterator[Step]:
    pytest = ["env", "OMP_NUM_THREADS=2", str(_PYTHON), *_PYTEST.split(), *gpu_test_files(SOURCE)]
    if device == "cpu":
        yield Step(
            "GPU tests, collected only", 60, [*pytest, "--collect-only", "-qq"], ("install",)
        )
        return
    # Most of their time goes to compiling. A worker that hangs prints its stack, and is replaced.
    pytest += ["-v", "-o", "faulthandler_timeout=60", "-o", "faulthandler_exit_on_timeout=true"]
    together = "-n", "auto", "--maxprocesses", "6", "-k", "not memory"
    yield Step("GPU tests", 140, [*pytest, *together], ("install",))
    # These measure the card's free memory, so nothing else may use it.
    yield Step("GPU memory tests", 60, [*pytest, "-k", "memory"], ("install",))


def gpu_test_files(source: Path) -> list[str]:
    """Those that have the mark, or whose fixtures do. Others import tools that the kit lacks."""
    files: set[Path] = set()
    for path in source.glob("*tests/**/*.py"):
        if b"mark.gpu" in path.read_bytes():
            files.update(path.parent.rglob("*.py") if path.name == "conftest.py" else [path])
    return sorted(str(path.relative_to(source)) for path in files if path.match("test_*.py"))
