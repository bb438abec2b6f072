import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_committed_stubs_are_current(tmp_path):
    subprocess.run(["make", "-o", ".venv/.dev", "proto", f"OUT={tmp_path}"], cwd=ROOT, check=True)
    fresh = {path.name: path.read_text() for path in tmp_path.glob("shardline_proto/*")}
    committed = {path.name: path.read_text() for path in ROOT.glob("proto/*/*_pb2*")}
    assert len(fresh) == 6
    assert fresh == committed, "run `make proto`"
