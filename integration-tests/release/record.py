"""Records a release's surface, from a checkout of it and the `bin` folder that it is installed in.

    PYTHONPATH=integration-tests python -m release.record NAME CHECKOUT CHECKOUT/.venv/bin

For a new release, first copy the last one's `configs` to NAME/configs, and add the new keys there
and the new routes to replies.py. Never record a release from anything but that release.
"""

import argparse
import hashlib
import shutil
import tempfile
from pathlib import Path

from release.commands import Installation, observe_commands, observe_make, observe_variables
from release.serving import observe_servers
from release.surface import Surface


def digests(release):
    """Of the files that users hold copies of, which no renaming here may touch."""
    surface = Surface()
    for folder in ("configs", "examples", "results"):
        for path in (release / folder).rglob("*.*"):
            if path.suffix != ".pyc":
                digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
                surface.add(str(path.relative_to(release)), digest)
    return surface


def record(release, installation):
    examples = installation.source / "examples/rag"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(examples, release / "examples/rag", ignore=ignore, dirs_exist_ok=True)
    (release / "results").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        seen = observe_servers(installation, release, Path(scratch))
        for path in Path(scratch).glob("bench.*"):
            shutil.copy(path, release / "results")
    seen["commands"] = observe_commands(installation, installation.bench_modules())
    seen["variables"] |= observe_variables(installation, seen["commands"])
    seen |= {"make": observe_make(installation), "digests": digests(release)}
    for name, surface in seen.items():
        surface.write(release / f"{name}.txt")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("name")
    parser.add_argument("checkout", type=Path)
    parser.add_argument("bin", type=Path)
    options = parser.parse_args()
    installation = Installation(options.checkout.absolute(), options.bin.absolute())
    record(Path(__file__).with_name(options.name), installation)
