"""The programs that the launcher runs but does not depend on, as `pkgutil.resolve_name` takes them.

Each takes seconds to import, and is imported only by the process that becomes it.
"""

SHARD = "shardline_shards.worker.main:run"  # takes a ShardConfig
# takes a ModelConfig and a shard count
PREFLIGHT = "shardline_shards.models.transformers_backend.preflight:check"
DOCTOR = "shardline_shards.worker.doctor:run"  # takes a shard count, and returns an exit status
BENCH = "shardline_bench.cli:main"  # takes the arguments, and returns an exit status
BATCH = "shardline._batch.cli:main"  # likewise

# For an entry point, the module that takes most of its time to start.
SLOW_IMPORTS = {SHARD: "shardline_shards.worker.shard"}
