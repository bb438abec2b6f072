"""Checks API keys, for HTTP and gRPC alike."""

from collections.abc import Iterable
from hashlib import sha256
from hmac import compare_digest

from shardline_router.http.wire import HttpError
from shardline_router.telemetry.request_trace import Identity


class ApiKeys:
    """A key is known by its position, which tells nothing of its secret."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._identities = {
            sha256(secret.encode()).digest(): Identity(f"key-{position}")
            for position, secret in enumerate(secrets, 1)
        }

    def identify(self, authorization: str) -> Identity:
        if not self._identities:
            return Identity()
        scheme, _, secret = authorization.partition(" ")
        # Digests have one length, and every key is tried: the time taken tells nothing of them.
        offered = sha256(secret.strip().encode("latin-1", "replace")).digest()
        matches = [who for known, who in self._identities.items() if compare_digest(offered, known)]
        if scheme.lower() != "bearer" or not matches:
            message = "missing or wrong API key: send `Authorization: Bearer <key>`"
            raise HttpError(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})
        return matches[0]
