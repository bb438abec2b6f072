"""The life of a shard process."""

import os
from contextlib import closing
from dataclasses import replace

from shardline_checkpoint.encoders import read_layout
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.fingerprint import Fingerprinting
from shardline_checkpoint.host import node_cpus
from shardline_checkpoint.imports import without_collection
from shardline_proto import shard_pb2
from shardline_proto.shard_config import ShardConfig
from shardline_shards.errors import is_out_of_memory
from shardline_shards.worker.server import RouterLink


def run(config: ShardConfig) -> None:
    """Serve one router until its stream ends. A failure is sent to the router, then raised."""
    config = _on_one_node(config)
    with closing(RouterLink(config)) as link:
        try:
            _serve(config, link)
        except Exception as error:
            kind = "" if isinstance(error, SetupError) else f"{type(error).__name__}: "
            message = f"{kind}{error}".encode(errors="replace").decode()
            failure = shard_pb2.Failure(message=message, out_of_memory=is_out_of_memory(error))
            link.send(shard_pb2.Reply(failure=failure))
            raise


def _on_one_node(config: ShardConfig) -> ShardConfig:
    """Before it has other threads. Linux takes a page from the node of the first to touch it."""
    rank, ranks = config.local
    cpus = node_cpus(config.replica * ranks + rank, config.num_replicas * ranks)
    if not cpus or config.device != "cpu" or config.threads:
        return config
    counted = replace(config, threads=config.thread_count)
    os.sched_setaffinity(0, cpus)
    return counted


def _serve(config: ShardConfig, link: RouterLink) -> None:
    """Imports that are still to do take seconds, and the router's pings are answered meanwhile."""
    if config.program:
        from shardline_shards.worker.program_shard import serve_program

        return serve_program(config, config.program, link)
    weights = Fingerprinting(config.model.folder)
    if layout := read_layout(config.model.folder):
        from shardline_shards.worker.encoder_shard import EncoderShard

        return EncoderShard(config, layout).serve(link, weights.finish())
    with without_collection():
        from shardline_shards.worker.shard import Shard
    return Shard.load(config).serve(link, weights.finish())
