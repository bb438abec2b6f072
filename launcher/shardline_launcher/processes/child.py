"""The entry point of the router and of each shard. process.py is the launcher's side."""

import logging
import os
import pickle
import socket
import sys
from contextlib import suppress

from shardline_checkpoint.errors import SetupError
from shardline_launcher import logs
from shardline_launcher.processes.control import Message

log = logging.getLogger(__name__)


def main(name: str, control_fd: str) -> int:
    control = socket.socket(fileno=int(control_fd))
    control.set_inheritable(False)
    job, log_flags = pickle.load(sys.stdin.buffer)
    logs.configure(name, log_flags)
    try:
        job(control)
    except Exception as error:
        text = str(error)
        if not isinstance(error, SetupError):
            log.exception("Failed")
            text = f"{type(error).__name__}: {error}"
        with suppress(OSError):
            control.sendall(Message("failed", text=text).encode())
        return 1
    return 0


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    logging.shutdown()
    os._exit(status)  # a thread that is stuck in a collective or a tokenizer must not hold it up
