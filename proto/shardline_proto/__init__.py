"""The router-to-shard protocol. `make proto` generates the pb2 modules from shard.proto."""
