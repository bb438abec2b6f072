"""`shardline serve` with the real launcher, router and tokenizer, and simulated shards."""

from shardline_bench.router.simulated_shard import SimulatedJob
from shardline_launcher.cli import serve_command

if __name__ == "__main__":
    serve_command("simulated_server", "127.0.0.1", SimulatedJob)
