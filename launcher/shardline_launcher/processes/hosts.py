"""`shardline shard` and `shardline router`: the two halves of a server that spans hosts.

torchrun starts the shards, and starts the whole replica again when one of them ends.
"""

import asyncio
import json
import logging
import math
import os
import signal
import socket
from collections.abc import Mapping
from dataclasses import replace
from hashlib import sha256
from ipaddress import ip_address
from pkgutil import resolve_name

import uvloop

from shardline_checkpoint.describe import describe_model
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.hub import Checkpoint, download_weights
from shardline_checkpoint.options import read_json
from shardline_launcher import entry_points
from shardline_launcher.config import hardware
from shardline_launcher.config.files import read_keys, read_pem
from shardline_launcher.config.model_settings import ModelSettings
from shardline_launcher.config.settings import Settings, settle
from shardline_launcher.processes.keeper import kept_checkpoint
from shardline_launcher.processes.listeners import authority
from shardline_launcher.processes.preflight import preflight
from shardline_launcher.processes.router_job import route
from shardline_proto.flags import Flags, HostFlags
from shardline_proto.handshake import Handshake
from shardline_proto.shard_config import Host
from shardline_router.config import GeneratorConfig
from shardline_router.transport.link import Replacer

log = logging.getLogger(__name__)

TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class TorchrunSupervisor:
    """The router's Supervisor of a replica that restarts itself once its streams have closed."""

    replacer: Replacer | None = None
    start_seconds = math.inf  # its hosts may still be waiting to be scheduled, or downloading

    def __init__(self, handshake: Handshake, trusted_certificates: bytes | None) -> None:
        self.handshake: Handshake | None = handshake
        self.trusted_certificates = trusted_certificates

    async def started(self) -> None:
        pass

    async def died(self) -> str:
        return await asyncio.Future[str]()

    def kill(self) -> None:
        pass

    def restart(self) -> None:
        pass


def join_shards(settings: Settings, listeners: list[socket.socket]) -> None:
    flags, (name, model) = settings.flags.hosts, _generator(settings)
    trusted = read_pem("--shard-tls-ca", flags.shard_tls_ca) if flags.shard_tls_ca else None
    supervisors = [
        TorchrunSupervisor(_handshake(model, len(replica)), trusted)
        for replica in flags.shard_addresses
    ]
    config = settings.router({name: flags.shard_addresses})
    uvloop.run(route(config, supervisors, listeners, asyncio.Event(), _stop_at_next_signal))


def _stop_at_next_signal() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, os._exit, 0)


def run_shard(flags: Flags, environment: Mapping[str, str]) -> None:
    """Never succeeds: when its router goes, torchrun has to start it afresh for the next."""
    if not all(environment.get(name, "").isdigit() for name in TORCHRUN_VARIABLES):
        raise SetupError(f"start it with torchrun, which sets {', '.join(TORCHRUN_VARIABLES)}")
    rank, world_size, local_rank, local_size = (int(environment[n]) for n in TORCHRUN_VARIABLES)
    host, port = ip_address(flags.hosts.shard_host), flags.hosts.shard_port + local_rank
    if (world_size > local_size or not host.is_loopback) and not _secret(flags.hosts):
        raise SetupError("a shard needs --shard-secret to listen beyond loopback or to span hosts")
    tls = _key_and_certificate(flags.hosts)
    local = hardware.place(replace(flags.shards, num_shard=local_size), environment)
    here = range(rank - local_rank, rank - local_rank + local_size)
    placement = replace(local, world_size=world_size, ranks_here=here)

    def fetch() -> Checkpoint:
        _, first = _generator(settle(flags, placement))
        asyncio.run(preflight(first))
        download_weights(first.checkpoint)
        return first.checkpoint

    run = environment.get("TORCHELASTIC_RUN_ID")  # other parents may not mean a restart
    found = fetch() if run is None else kept_checkpoint(f"{run} {flags.model}", fetch)
    _, settings = _generator(settle(flags, placement, found))
    if settings.draft:  # it cannot change an answer, so a restart may find other bytes
        download_weights(settings.draft)
    address = authority(str(host), port)
    config = replace(
        settings.shard(rank, address, rendezvous="env://"),
        host=Host(local_rank, local_size),
        handshake=_handshake(settings, world_size),
        tls=tls,
    )
    log.info("Rank %d of %d listens at %s", rank, world_size, address)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a handler could not interrupt a collective
    resolve_name(entry_points.SHARD)(config)
    raise SetupError("the router has closed its stream")


def _generator(settings: Settings) -> tuple[str, ModelSettings]:
    ((name, model),) = settings.models.items()
    if not isinstance(model.router, GeneratorConfig):
        raise SetupError(
            f"{name} does not generate, and so runs on one host: use `shardline serve`"
        )
    return name, model


def _secret(flags: HostFlags) -> str:
    return flags.shard_secret or "\n".join(
        read_keys("--shard-secret-file", flags.shard_secret_file)
    )


def _handshake(settings: ModelSettings, world_size: int) -> Handshake:
    model, facts = settings.model, describe_model(settings.model, 1)
    config = json.loads((model.folder / "config.json").read_bytes())
    weights = [settings.checkpoint.sha, facts.dtype, facts.quantize, model.quantize_head]
    identity = [config, weights, model.rope_scaling, model.rope_factor, model.kv_cache_dtype]
    identity += model.takes_adapters, model.takes_images, model.max_image_tokens
    identity.append(model.draft and read_json(model.draft.folder / "config.json"))
    identity.append(model.draft_head)
    identity += settings.flags.shards.fp8_activations, settings.flags.shards.int8_activations
    digest = sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return Handshake(_secret(settings.flags.hosts), digest, world_size)


def _key_and_certificate(flags: HostFlags) -> tuple[bytes, bytes] | None:
    key, certificate = flags.shard_tls_key, flags.shard_tls_cert
    if key and certificate:
        return read_pem("--shard-tls-key", key), read_pem("--shard-tls-cert", certificate)
    if key or certificate:
        raise SetupError("--shard-tls-key and --shard-tls-cert go together")
    return None
