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

    def identify(self, authorization: str, api_key: str = "") -> Identity:
        """From the headers `Authorization` and `x-api-key`. One right key is enough."""
        if not self._identities:
            return Identity()
        scheme, _, token = authorization.partition(" ")
        secrets = (token if scheme.lower() == "bearer" else "", api_key)
        # Digests have one length, and every key is tried: the time taken tells nothing of them.
        offered = [sha256(s.strip().encode("latin-1", "replace")).digest() for s in secrets if s]
        matches = [
            who
            for digest in offered
            for known, who in self._identities.items()
            if compare_digest(digest, known)
        ]
        if not matches:
            message = "missing or wrong API key: send `Authorization: Bearer <key>` or `x-api-key`"
            raise HttpError(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})
        return matches[0]
