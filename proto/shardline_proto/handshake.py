"""What a router shows to shards that no launcher started for it, as the metadata of its stream."""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import sha256

import grpc

SECRET, MODEL, WORLD_SIZE = "shardline-secret-bin", "shardline-model", "shardline-world-size"
# A shard that answers with one of these will not change its mind.
REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION)

Metadata = Iterable[tuple[str, str | bytes]]


@dataclass(frozen=True)
class Handshake:
    secret: str = field(repr=False)  # empty only on loopback
    model: str  # a digest of its config and of the flags that change its results
    world_size: int

    def metadata(self) -> tuple[tuple[str, str | bytes], ...]:
        digest = sha256(self.secret.encode(errors="surrogateescape")).digest()
        return (SECRET, digest), (MODEL, self.model), (WORLD_SIZE, str(self.world_size))

    def refusal(self, metadata: Metadata) -> tuple[grpc.StatusCode, str] | None:
        """Why a caller may not use this shard, if it may not."""
        theirs, ours = dict(metadata), dict(self.metadata())
        offered, secret = theirs.get(SECRET), ours[SECRET]
        assert isinstance(secret, bytes)
        if not (isinstance(offered, bytes) and hmac.compare_digest(offered, secret)):
            return REFUSALS[0], "the --shard-secret is missing or wrong"
        if theirs.get(MODEL) != self.model:
            return REFUSALS[1], "it serves another model: give both commands the same model flags"
        if theirs.get(WORLD_SIZE) != ours[WORLD_SIZE]:
            return REFUSALS[1], f"its replica has {self.world_size} ranks: list an address for each"
        return None
