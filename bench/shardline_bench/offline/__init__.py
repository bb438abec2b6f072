"""Installing and checking Shardline on a machine with no network.

`kit` runs on a connected machine and `check` on the other one. Both start before Shardline is
installed, so they, and what they import, use the standard library alone.
"""

from pathlib import Path

SOURCE = Path(__file__).resolve().parents[3]  # when run from a checkout
KIT = SOURCE / "offline-kit"
