"""Benchmarks of the router alone, against shards that compute nothing."""
