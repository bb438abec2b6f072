"""Under torchrun no process of ours outlives a restart, so one is left to hold the checkpoint.

The first rank on a host starts it, and it ends with torchrun. Run as a module, this file is that
process.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

from shardline_checkpoint.files import private_folder
from shardline_checkpoint.hub import Checkpoint
from shardline_launcher.config.parsing import without_secrets
from shardline_launcher.processes.held import HeldCheckpoint

POLL_SECONDS = 1.0


def kept_checkpoint(name: str, fetch: Callable[[], Checkpoint]) -> Checkpoint:
    """What `fetch` gave to the first child of this process's parent that asked for `name`."""
    parent = os.getppid()
    key = sha256(f"{os.getuid()} {parent} {name}".encode(errors="replace")).hexdigest()[:16]
    home = private_folder(Path(tempfile.gettempdir(), f"shardline.kept-{key}"))
    folder, note = home / "model", home / "commit.json"
    with (home / "turn").open("w") as turn, (home / "alive").open("w") as alive:
        fcntl.flock(turn, fcntl.LOCK_EX)
        try:
            fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # the keeper has it
            return Checkpoint(folder, json.loads(note.read_text()))
        shutil.rmtree(folder, ignore_errors=True)
        checkpoint = fetch()
        held = HeldCheckpoint(checkpoint.folder, folder)
        held.copy_small_files()
        held.hold_weights()
        note.write_text(json.dumps(checkpoint.sha))
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(parent), str(home)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=without_secrets(os.environ),
            pass_fds=(alive.fileno(), *held.descriptors),
            start_new_session=True,  # torchrun kills a rank's whole group
        )
        held.link_through(str(keeper.pid))
        return Checkpoint(folder, checkpoint.sha)


def _is_running(pid: str) -> bool:
    try:
        return Path("/proc", pid, "stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def _keep(parent: str, home: str) -> None:
    fcntl.flock(os.open(home, os.O_RDONLY), fcntl.LOCK_SH)  # systemd-tmpfiles then leaves it alone
    while _is_running(parent):
        time.sleep(POLL_SECONDS)
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    _keep(*sys.argv[1:])
