"""Checks API keys, for HTTP and gRPC alike."""

import secrets
from collections.abc import Iterable
from hashlib import sha256
from time import monotonic

from shardline_router.config import KeyConfig, digest_of
from shardline_router.http.wire import HttpError
from shardline_router.scheduling.accounts import Account
from shardline_router.telemetry.request_trace import Identity


class ApiKeys:
    """A plain key is called `key-N`, by the order in which this server first met its secret."""

    def __init__(self, plain: Iterable[str], named: Iterable[KeyConfig] = ()) -> None:
        self.accounts: list[Account] = []
        self._identities: dict[bytes, Identity] = {}
        self._numbers: dict[bytes, int] = {}
        self.replace(plain, named)

    def replace(self, plain: Iterable[str], named: Iterable[KeyConfig]) -> None:
        """A key keeps its account if it keeps its name, or else one of its secrets."""
        configs = [*map(self._plain, dict.fromkeys(map(digest_of, plain))), *named]
        by_name = {account.name: account for account in self.accounts}
        kept = [by_name.pop(config.name, None) for config in configs]
        self.accounts = []
        for config, account in zip(configs, kept, strict=True):
            account = account or _renamed(config, by_name) or Account(config, secrets.token_hex())
            account.configure(config, monotonic())
            self.accounts.append(account)
        self._identities = {
            digest: Identity(account)
            for account in self.accounts
            for digest in account.config.digests
        }

    def identify(self, authorization: str, api_key: str = "") -> Identity:
        """From the headers `Authorization` and `x-api-key`. One right key is enough."""
        if not self._identities:
            return Identity()
        scheme, _, token = authorization.partition(" ")
        for secret in filter(None, (token if scheme.lower() == "bearer" else "", api_key)):
            # Only digests are compared, so the time taken tells nothing of a secret.
            digest = sha256(secret.encode("latin-1", "replace").strip()).digest()
            if identity := self._identities.get(digest):
                return identity
        message = "missing or wrong API key: send `Authorization: Bearer <key>` or `x-api-key`"
        raise HttpError(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})

    def _plain(self, digest: bytes) -> KeyConfig:
        number = self._numbers.setdefault(digest, len(self._numbers) + 1)
        return KeyConfig(name=f"key-{number}", digests=frozenset([digest]), is_named=False)


def _renamed(config: KeyConfig, unclaimed: dict[str, Account]) -> Account | None:
    for name, account in unclaimed.items():
        if account.config.digests & config.digests:
            return unclaimed.pop(name)
    return None
