"""The API keys: plain ones from the flags, and named ones from the config file's [keys.NAME]."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardline_checkpoint.errors import SetupError
from shardline_launcher.config.config_file import ConfigFile, suggestion
from shardline_launcher.config.files import read_keys
from shardline_proto.flag_values import BOOLEAN, PATH, POSITIVE, TEXT, whole
from shardline_proto.flags import Flag, ServerFlags
from shardline_router.config import KeyConfig, digest_of

_SETTINGS = {
    "secret": Flag(TEXT, "", repeats=True),
    "secret_sha256": Flag(TEXT, "", repeats=True),
    "secret_file": Flag(PATH, ""),
    "weight": Flag(POSITIVE, ""),
    "max_concurrent_requests": Flag(whole(1), ""),
    "tokens_per_minute": Flag(whole(1), ""),
    "best_priority": Flag(whole(-100, 100), ""),
    "models": Flag(TEXT, "", repeats=True),
    "private_cache": Flag(BOOLEAN, ""),
}


@dataclass(frozen=True)
class KeySources:
    """Where the secrets are. Their files can be read again and again."""

    flags: ServerFlags
    named: tuple[tuple[KeyConfig, Path | None], ...]

    @classmethod
    def of(
        cls, flags: ServerFlags, file: ConfigFile | None, models: Collection[str]
    ) -> "KeySources":
        named = [_named(file, name, models) for name in file.key_names] if file else []
        return cls(flags, tuple(named))

    def read(self, is_locked: bool = False) -> Mapping[str, Any]:
        """The keys' fields of ApiConfig. Once a server has keys, emptying a file revokes its."""
        plain = self.flags.api_key + read_keys("--api-key-file", self.flags.api_key_file, is_locked)
        owners, named = dict.fromkeys(map(digest_of, plain), "a plain key"), []
        for key, path in self.named:
            secrets = read_keys(f"the secret-file of the key {key.name},", path, is_locked)
            named.append(replace(key, digests=key.digests.union(map(digest_of, secrets))))
            for digest in named[-1].digests:
                if (owner := owners.setdefault(digest, key.name)) != key.name:
                    raise SetupError(f"the key {key.name} has the same secret as {owner}")
        if is_locked and not owners:
            raise SetupError("no key would be left, and only a restart can open the server to all")
        return {"api_keys": plain, "named_keys": tuple(named)}


def _named(file: ConfigFile, name: str, models: Collection[str]) -> tuple[KeyConfig, Path | None]:
    place = ("keys", name)
    if re.fullmatch(r"key-\d+", name):
        file.refuse(place, "such names are those of the plain keys")
    values = file.flags(place, _SETTINGS)
    digests = {digest_of(secret.strip()) for secret in values.pop("secret", ())}
    for text in values.pop("secret_sha256", ()):
        if not re.fullmatch(r"[0-9a-fA-F]{64}", text.strip()):
            rule = "must be 64 hexadecimal digits, as from `printf %s SECRET | sha256sum`"
            file.refuse(place, f"its secret-sha256 {rule}")
        digests.add(bytes.fromhex(text))
    path = values.pop("secret_file", None)
    if not (digests or path) or digest_of("") in digests:
        file.refuse(place, "it needs a secret that is not empty, a secret-sha256 or a secret-file")
    if "models" in values:
        values["models"] = frozenset(values["models"])
        for model in sorted(values["models"] - set(models)):
            file.refuse(place, f"there is no model `{model}`. {suggestion(model, models)}")
    return KeyConfig(name=name, digests=frozenset(digests), **values), path
