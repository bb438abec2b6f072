"""Binds the ports in the launcher, so that a clash is reported before anything loads."""

import logging
import os
import socket

from shardline_checkpoint.errors import SetupError
from shardline_launcher.config.parsing import is_ip_address

log = logging.getLogger(__name__)

BACKLOG = 4096


def bind_address(hostname: str | None, default: str) -> str:
    if hostname == "localhost":
        return "127.0.0.1"
    if hostname and not is_ip_address(hostname):
        log.warning("--hostname %s is not an IP address: binding %s", hostname, default)
        return default
    return hostname or default


def listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise SetupError(f"cannot listen on {host} at {flag} {port}: {cause}") from None


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url(listener: socket.socket) -> str:
    return f"http://{authority(*listener.getsockname()[:2])}"
