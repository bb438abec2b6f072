"""The version that replies report."""

from importlib.metadata import PackageNotFoundError, version

try:
    VERSION = version("shardline")
except PackageNotFoundError:  # run from a source tree
    VERSION = "0+unknown"
