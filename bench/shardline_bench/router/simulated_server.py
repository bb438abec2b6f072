"""`shardline serve` with the real launcher, router and tokenizer, and simulated shards."""

from functools import partial

from shardline_bench.router.simulated_shard import SimulatedJob
from shardline_launcher import cli, commands

if __name__ == "__main__":
    cli.execute(cli.serve_parser("simulated", partial(commands.serve, shard_job=SimulatedJob)))
