"""Which blocks of the shards' caches each sequence holds."""
