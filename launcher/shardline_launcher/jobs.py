"""A child's job, and a shard's. The heavy imports happen in `run`, never in the launcher."""

import ctypes
import os
import signal
import socket
from dataclasses import dataclass
from typing import Protocol

from shardline_shards.config import ShardConfig

PR_SET_PDEATHSIG = 1


class Job(Protocol):
    def run(self, control: socket.socket) -> None: ...


@dataclass(frozen=True)
class ShardJob:
    config: ShardConfig
    launcher_pid: int

    def run(self, control: socket.socket) -> None:
        # A service manager signals every process, but shards must outlast the router's draining.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == self.launcher_pid:
            self.serve()

    def serve(self) -> None:
        from shardline_shards.main import run

        run(self.config)
