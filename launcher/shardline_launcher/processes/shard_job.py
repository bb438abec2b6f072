"""What a shard's process runs. Its heavy imports happen there, never in the launcher."""

import ctypes
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from logging.handlers import BufferingHandler
from pkgutil import resolve_name

from shardline_proto.shard_config import ShardConfig

PR_SET_PDEATHSIG = 1


def ignore_signals() -> None:
    """A service manager signals every process, but shards must outlast the router's draining."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def import_early(modules: Sequence[str]) -> list[logging.LogRecord]:
    """In a spare. Return what was logged meanwhile, since the log has no format yet."""
    ignore_signals()
    logging.captureWarnings(True)
    logging.root.addHandler(held := BufferingHandler(sys.maxsize))
    with suppress(Exception):  # the job will import them too, and report the failure
        for module in modules:
            import_module(module)
    return list(held.buffer)


def become_shard(config: ShardConfig, parent_pid: int, entry_point: str, _: socket.socket) -> None:
    ignore_signals()
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == parent_pid:
        resolve_name(entry_point)(config)
