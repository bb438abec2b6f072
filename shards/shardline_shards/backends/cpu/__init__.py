"""The tuned CPU backend. Importing it raises ImportError if the kernels were not built."""

from shardline_shards.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
