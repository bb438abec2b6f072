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
            weights = Fingerprinting(config.model.folder)
            # Importing torch takes seconds, and the router's pings are answered meanwhile.
            if layout := read_layout(config.model.folder):
                from shardline_shards.worker.encoder_shard import EncoderShard

                EncoderShard(config, layout).serve(link, weights.finish())
            else:
                from shardline_shards.worker.shard import Shard

                Shard.load(config).serve(link, weights.finish())
        except Exception as error:
            kind = "" if isinstance(error, SetupError) else f"{type(error).__name__}: "
            message = f"{kind}{error}".encode(errors="replace").decode()
            failure = shard_pb2.Failure(message=message, out_of_memory=is_out_of_memory(error))
            link.send(shard_pb2.Reply(failure=failure))
            raise
