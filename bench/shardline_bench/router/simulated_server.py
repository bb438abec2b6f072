"""`shardline serve` with the real launcher, router and tokenizer, and simulated shards."""

from functools import partial

from shardline_launcher import cli, commands

if __name__ == "__main__":
    serve = partial(commands.serve, shard_entry_point="shardline_bench.router.simulated_shard:run")
    cli.execute(cli.serve_parser("simulated", serve))
