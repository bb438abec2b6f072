"""The check that all the shards of a model, now and after any restart, hold the same weights."""

from shardline_proto import shard_pb2 as pb
from shardline_router.transport.link import ShardsLost


class ServedWeights:
    """One version of a model's weights."""

    def __init__(self, label: str | None = None) -> None:
        self.label = label  # as the operator named it
        self.fingerprint: str | None = None  # of the first shards that were ready

    @property
    def headers(self) -> dict[str, str]:
        named = {"x-weights-fingerprint": self.fingerprint, "x-weight-version": self.label}
        return {name: value for name, value in named.items() if value}

    def check(self, reports: list[pb.Ready], restarted: bool) -> None:
        """Raises ShardsLost for shards that may not serve."""
        if self.fingerprint is None:
            self.fingerprint = reports[0].weights_fingerprint
        others = {report.weights_fingerprint for report in reports} - {self.fingerprint}
        if not others:
            return
        new, old = min(others)[:12], self.fingerprint[:12]
        if restarted:
            raise ShardsLost(
                f"the weights were overwritten after the server started (it serves {old}, and the "
                f"new shards read {new}): put the files back, or restart the whole server"
            )
        raise ShardsLost(
            f"the shards hold different weights ({old} and {new}): give every host the same files"
        )
