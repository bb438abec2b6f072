"""Collects the wheels that Shardline needs and that a machine with no network lacks."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from shardline_bench.offline import KIT, SOURCE

_CHECK_TOOLS = ("pip", "pytest", "pytest-instafail", "pytest-timeout", "pytest-xdist")
_OLDEST_GLIBC = 17
_MIB = 1 << 20


def main(argv: Sequence[str] | None = None) -> None:
    options = _parse(argv)
    installed = read_installed(options.installed)
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text(encoding="utf-8"))
    needed = [
        *project["project"]["dependencies"],
        *project["dependency-groups"]["build"],
        *_CHECK_TOOLS,
    ]
    optional = project["project"]["optional-dependencies"]["quantize"]
    target = _target_flags(options.python, options.glibc, options.arch)
    core = missing(needed, installed, target)
    quantize = missing([*needed, *optional], installed, target)
    shutil.rmtree(KIT, ignore_errors=True)
    _download(core, KIT / "core", target)
    _download(quantize - core, KIT / "quantize", target)
    if cuda := installed.get("cuda-toolkit"):
        for wheel in KIT.glob("quantize/bitsandbytes-*.whl"):
            keep_one_cuda(wheel, cuda)
    check_size(options.max_mib)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("make offline-kit", description=__doc__)
    add = parser.add_argument_group("The machine with no network").add_argument
    default = SOURCE / "deploy/offline/installed.txt"
    add("--installed", type=Path, default=default, help="its `pip list --format freeze`")
    add("--python", default="3.12", metavar="3.N", help="%(default)s")
    glibcs = [f"2.{minor}" for minor in range(_OLDEST_GLIBC, 100)]
    add("--glibc", choices=glibcs, default="2.35", metavar="2.N", help="%(default)s, or later")
    add("--arch", default="x86_64", help="its `uname -m`: %(default)s")
    add("--max-mib", type=float, default=60, help="for the kit and the source: %(default)s")
    return parser.parse_args(argv)


def read_installed(path: Path) -> dict[str, str]:
    """Versions by normalised name."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from None
    installed = {}
    for number, line in enumerate(lines, 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        if not (pin := re.fullmatch(r"(\w[\w.-]*) *== *(\d[\w.+!-]*)", entry)):
            raise SystemExit(
                f"{path}, line {number}: {entry!r} is not NAME==VERSION. "
                "`pip list --format freeze` writes such lines."
            )
        installed[re.sub(r"[-_.]+", "-", pin[1]).lower()] = pin[2]
    return installed


def _target_flags(python: str, glibc: str, arch: str) -> list[str]:
    """pip matches a platform tag exactly, so every older glibc is named too."""
    minors = range(int(glibc.removeprefix("2.")), _OLDEST_GLIBC - 1, -1)
    tags = [*(f"manylinux_2_{minor}" for minor in minors), "manylinux2014"]
    platforms = (f"--platform={tag}_{arch}" for tag in tags)
    return ["--only-binary=:all:", f"--python-version={python}", *platforms]


def missing(needed: Sequence[str], installed: Mapping[str, str], flags: Sequence[str]) -> set[str]:
    """What pip would add to, or upgrade in, an environment that has `installed`, as pins."""
    with TemporaryDirectory() as scratch:
        venv.create(scratch, symlinks=True)
        (site,) = Path(scratch).glob("lib/python*/site-packages")
        for name, version in installed.items():
            record = site / f"{name.replace('-', '_')}-{version}.dist-info"
            record.mkdir()
            metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            (record / "METADATA").write_text(metadata)
        report = Path(scratch, "report.json")
        plan = "install", "--dry-run", "--no-warn-conflicts", f"--report={report}"
        _pip(f"--python={scratch}", *plan, *flags, *needed)
        chosen = (each["metadata"] for each in json.loads(report.read_bytes())["install"])
        return {f"{each['name']}=={each['version']}" for each in chosen}


def _download(pins: set[str], folder: Path, flags: Sequence[str]) -> None:
    folder.mkdir(parents=True)
    if pins:
        _pip("download", "--no-deps", f"--dest={folder}", *flags, *sorted(pins))


def _pip(*arguments: str) -> None:
    if subprocess.call([sys.executable, "-m", "pip", "--quiet", *arguments]):
        raise SystemExit("pip failed, for the reason above.")


def keep_one_cuda(wheel: Path, cuda: str) -> None:
    """bitsandbytes has a library for each GPU runtime, and those are nearly all of its size.

    It loads the one for torch's CUDA or, failing that, another of the same major version.
    """
    with zipfile.ZipFile(wheel) as whole:
        files = {entry: whole.read(entry) for entry in whole.infolist()}
    major, _, rest = cuda.partition(".")
    exact = f"cuda{major}{rest.partition('.')[0]}"
    wanted = exact if any(exact in entry.filename for entry in files) else f"cuda{major}"
    unused = re.compile(rf"libbitsandbytes_(?!cpu|{wanted})")
    with zipfile.ZipFile(wheel, "w") as trimmed:
        for entry, data in files.items():
            if entry.filename.endswith(".dist-info/RECORD"):
                lines = data.decode().splitlines(keepends=True)
                data = "".join(line for line in lines if not unused.search(line)).encode()
            if not unused.search(entry.filename):
                trimmed.writestr(entry, data)


def check_size(max_mib: float) -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=SOURCE, text=True).split("\0")
    source = [path for name in names if (path := SOURCE / name).is_file()]
    parts = {"source": source} | {part.name: [*part.iterdir()] for part in sorted(KIT.iterdir())}
    sizes = {name: sum(p.stat().st_size for p in paths) / _MIB for name, paths in parts.items()}
    total = sum(sizes.values())
    details = ", ".join(f"{name} {size:.1f}" for name, size in sizes.items())
    print(f"{KIT} and the source take {total:.1f} MiB: {details}.")
    if total > max_mib:
        largest = sorted(KIT.glob("*/*.whl"), key=lambda wheel: -wheel.stat().st_size)[:5]
        raise SystemExit(
            f"That is over --max-mib {max_mib:g}. Raise it, or add to --installed what else the "
            f"machine has. The largest wheels: {', '.join(wheel.name for wheel in largest)}"
        )


if __name__ == "__main__":
    main()
