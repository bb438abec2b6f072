"""`shardline serve` as the child of a program that uses the library."""

import io
import os
import signal
import socket
import threading
from contextlib import redirect_stderr, suppress

from shardline_checkpoint.errors import SetupError
from shardline_launcher import cli, commands
from shardline_launcher.processes.control import Message

# They come first, so a flag wins over them, and they win over the program's own PORT or HOSTNAME.
_DEFAULTS = (
    "--port=0",
    f"--hostname={commands.LOOPBACK}",
    "--log-level=warning",
    "--graceful-termination-timeout=0",
)


def serve(flags: list[str], control: socket.socket) -> None:
    """Sends the URL on `control`, and stops when that closes, however the parent ended."""
    parser = cli.serve_parser("shardline", commands.serve)
    try:
        with redirect_stderr(io.StringIO()) as complaint:
            arguments = parser.parse_args([*_DEFAULTS, *flags])
    except SystemExit:
        raise SetupError(complaint.getvalue().partition("error: ")[2].strip()) from None

    def announce(url: str) -> None:
        control.sendall(Message("started", text=url).encode())

    with suppress(KeyboardInterrupt):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        threading.Thread(target=_stop_at_close, args=[control], daemon=True).start()
        commands.serve(arguments, on_listening=announce)


def _stop_at_close(control: socket.socket) -> None:
    with suppress(ConnectionError):
        control.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)
