"""The shards: one process per tensor-parallel rank, executing the steps that the router plans."""
