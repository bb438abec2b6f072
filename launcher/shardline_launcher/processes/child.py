"""The entry point of the router and of each shard. process.py is the launcher's side."""

import logging
import os
import pickle
import sys
from contextlib import suppress

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.imports import without_collection
from shardline_launcher import logs
from shardline_launcher.processes import descriptors
from shardline_launcher.processes.control import Message
from shardline_launcher.processes.shard_job import import_early

log = logging.getLogger(__name__)


def main(_title: str, control_fd: str, *modules: str) -> int:
    with without_collection():
        early_records = import_early(modules) if modules else []
        if not sys.stdin.buffer.peek():  # type: ignore[union-attr]
            return 0  # the launcher has gone
        name, log_flags, files = pickle.load(sys.stdin.buffer)
        logs.configure(name, log_flags)
        for record in early_records:
            logging.root.handle(record)
        control = descriptors.receive(int(control_fd), files)
        control.set_inheritable(False)
        job = pickle.load(sys.stdin.buffer)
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
