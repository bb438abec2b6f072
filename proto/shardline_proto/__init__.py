"""The router-to-shard protocol. `make proto` generates the modules here from shard.proto."""
