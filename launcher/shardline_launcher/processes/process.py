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

from shardline_launcher.processes import descriptors
from shardline_launcher.processes.control import Channel
from shardline_proto.flags import LogFlags

Job = Callable[[socket.socket], None]  # takes the child's end of the channel


class Child:
    def __init__(
        self, process: asyncio.subprocess.Process, end: socket.socket, channel: Channel
    ) -> None:
        self.channel = channel
        self.pid = process.pid
        self._process = process
        self._end = end  # of the channel

    @classmethod
    async def spawn(cls, title: str, environment: Mapping[str, str], *modules: str) -> Self:
        """It waits for a job. A future shard first imports the modules. `ps` shows the title."""
        ours, theirs = socket.socketpair()
        channel = await Channel.open(ours)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "shardline_launcher.processes.child"),
                *(title, str(theirs.fileno()), *modules),
                stdin=asyncio.subprocess.PIPE,
                env=environment,
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that Ctrl-C reaches only the launcher
            )
        return cls(process, ours, channel)

    def assign(self, name: str, job: Job, logs: LogFlags, files: Sequence[int] = ()) -> None:
        """The job finds those descriptors under the same numbers."""
        with suppress(ConnectionError):  # it has died, as its channel will tell
            descriptors.send(self._end, files)
        # Through a pipe, since other users can read a command line, and the job has the API keys.
        assert self._process.stdin is not None
        self._process.stdin.write(pickle.dumps((name, logs, files)) + pickle.dumps(job))
        self._process.stdin.close()

    @property
    def is_running(self) -> bool:
        return self._process.returncode is None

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
