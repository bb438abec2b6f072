"""Checks --admin-key, which opens the routes that change a running server."""

from base64 import b64decode
from hashlib import sha256
from hmac import compare_digest

from shardline_router.http.wire import HttpError


class AdminKey:
    def __init__(self, secret: str | None) -> None:
        self._digest = _digest(secret.encode(errors="surrogateescape")) if secret else None

    def is_in(self, authorization: str, api_key: str) -> bool:
        """In the header `Authorization` or `x-api-key`."""
        if self._digest is None:
            return False
        offered = _secret_in(authorization), api_key.encode("latin-1")
        return any(compare_digest(_digest(each), self._digest) for each in offered if each.strip())

    @staticmethod
    def refusal() -> HttpError:
        message = "this route needs the --admin-key: send `Authorization: Bearer <key>`"
        return HttpError(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})


def _secret_in(authorization: str) -> bytes:
    """A client that sets no headers, as TRL's, can still send a password from its URL or .netrc."""
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() == "basic":
        try:
            return b64decode(token).partition(b":")[2]
        except ValueError:
            return b""
    return token.encode("latin-1") if scheme.lower() == "bearer" else b""


def _digest(secret: bytes) -> bytes:
    """Digests have one length, so the time that a comparison takes tells nothing of the key."""
    return sha256(secret.strip()).digest()
