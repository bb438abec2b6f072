"""What a shard's process runs. Its heavy imports happen there, never in the launcher."""

import ctypes
import os
import signal
import socket
from pkgutil import resolve_name

from shardline_proto.shard_config import ShardConfig

PR_SET_PDEATHSIG = 1


def become_shard(config: ShardConfig, parent_pid: int, entry_point: str, _: socket.socket) -> None:
    # A service manager signals every process, but shards must outlast the router's draining.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() == parent_pid:
        resolve_name(entry_point)(config)
