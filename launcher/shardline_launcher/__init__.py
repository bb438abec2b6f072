"""The `shardline` command: flags, start-up and supervision."""
