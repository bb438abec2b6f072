"""The life of a shard process."""

from contextlib import closing

from shardline_checkpoint.encoders import read_layout
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.fingerprint import Fingerprinting
from shardline_proto import shard_pb2
from shardline_proto.shard_config import ShardConfig
from shardline_shards.errors import is_out_of_memory
from shardline_shards.worker.server import RouterLink


def run(config: ShardConfig) -> None:
    """Serve one router until its stream ends. A failure is sent to the router, then raised."""
    with closing(RouterLink(config)) as link:
        try:
            _serve(config, link)
        except Exception as error:
            kind = "" if isinstance(error, SetupError) else f"{type(error).__name__}: "
            message = f"{kind}{error}".encode(errors="replace").decode()
            failure = shard_pb2.Failure(message=message, out_of_memory=is_out_of_memory(error))
            link.send(shard_pb2.Reply(failure=failure))
            raise


def _serve(config: ShardConfig, link: RouterLink) -> None:
    """Imports take seconds, and the router's pings are answered meanwhile."""
    if config.program:
        from shardline_shards.worker.program_shard import serve_program

        return serve_program(config, config.program, link)
    weights = Fingerprinting(config.model.folder)
    if layout := read_layout(config.model.folder):
        from shardline_shards.worker.encoder_shard import EncoderShard

        return EncoderShard(config, layout).serve(link, weights.finish())
    from shardline_shards.worker.shard import Shard

    return Shard.load(config).serve(link, weights.finish())
