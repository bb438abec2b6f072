"""Prints the version of all that Shardline depends on, and fails if one is missing or unfit."""

import sys
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, distribution

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def survey(name: str, versions: dict[str, str]) -> Iterator[str]:
    """Fills in `versions` for a package and its dependencies, and yields what is wrong.

    `pip check` would also complain about the machine's other packages, which are never imported.
    """
    package = distribution(name)
    versions[canonicalize_name(name)] = package.version
    for needed in map(Requirement, package.requires or ()):
        if needed.marker and not needed.marker.evaluate({"extra": ""}):
            continue
        try:
            if canonicalize_name(needed.name) not in versions:
                yield from survey(needed.name, versions)
        except PackageNotFoundError:
            yield f"{name} needs {needed}, which is not installed."
            continue
        found = versions[canonicalize_name(needed.name)]
        if not needed.specifier.contains(found, prereleases=True):
            yield f"{name} needs {needed}, but {found} is installed."


if __name__ == "__main__":
    versions: dict[str, str] = {}
    problems = list(survey("shardline", versions))
    print(", ".join(f"{name} {version}" for name, version in sorted(versions.items())))
    sys.exit("\n".join(problems) or 0)
