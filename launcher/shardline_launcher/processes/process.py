"""A child process, as the launcher sees it. child.py is the other side."""

import asyncio
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Self

from shardline_launcher.processes.control import Channel
from shardline_proto.flags import LogFlags


class Child:
    def __init__(self, process: asyncio.subprocess.Process, channel: Channel) -> None:
        self.channel = channel
        self.pid = process.pid
        self._process = process

    @classmethod
    async def start(
        cls,
        name: str,
        job: Callable[[socket.socket], None],  # takes the child's end of the channel
        logs: LogFlags,
        environment: Mapping[str, str],
        inherit: Sequence[int] = (),
    ) -> Self:
        ours, theirs = socket.socketpair()
        channel = await Channel.open(ours)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "shardline_launcher.processes.child"),
                *(name, str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,
                env=environment,
                pass_fds=(theirs.fileno(), *inherit),
                process_group=0,  # so that Ctrl-C reaches only the launcher
            )
        # Through a pipe, since other users can read a command line, and the job has the API keys.
        assert process.stdin is not None
        process.stdin.write(pickle.dumps((job, logs)))
        process.stdin.close()
        return cls(process, channel)

    async def ending(self) -> str | None:
        """Wait for it to exit, and say how it did. None if it succeeded."""
        code = await self._process.wait()
        if code < 0:
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with status {code}" if code else None

    def terminate(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)

    async def kill(self) -> None:
        """With whatever it has started, such as a compiler."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        await self._process.wait()
        self.channel.close()
