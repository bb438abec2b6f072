"""Run this with the Python that has torch. docs/deployment.md says what it does."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench"))
    from shardline_bench.offline.check import main

    sys.exit(main())
