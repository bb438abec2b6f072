"""`shardline plan`."""
