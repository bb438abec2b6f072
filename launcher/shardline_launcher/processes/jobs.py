"""A child's job, and a shard's. The heavy imports happen in `run`, never in the launcher."""

import ctypes
import os
import signal
import socket
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Protocol

from shardline_proto.shard_config import ShardConfig

PR_SET_PDEATHSIG = 1


class Job(Protocol):
    def run(self, control: socket.socket) -> None: ...


@dataclass(frozen=True)
class ShardJob:
    config: ShardConfig
    launcher_pid: int
    entry_point: str

    def run(self, control: socket.socket) -> None:
        # A service manager signals every process, but shards must outlast the router's draining.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == self.launcher_pid:
            resolve_name(self.entry_point)(self.config)
