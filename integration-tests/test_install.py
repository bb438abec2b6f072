"""Installed as a user would, away from the checkout. `make test-install` runs these."""

import subprocess
import sys
from pathlib import Path

import pytest
from servers import Server

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    return folder


def install_and_serve(venv, source):
    """Return /info and the log."""
    pip = [venv / "bin/pip", "--quiet"]
    subprocess.run([*pip, "uninstall", "--yes", "shardline"], check=True)
    constraints = ("--constraint", ROOT / "constraints.txt")
    subprocess.run([*pip, "install", "--no-cache-dir", *constraints, source], check=True, cwd=venv)
    with Server("--num-shard", 2, command=(venv / "bin/shardline", "serve"), cwd=venv) as server:
        assert server.stream_text("The capital of France is", 1) == " Paris"
        assert server.client.get("/docs").status_code == 200
        return server.client.get("/info").json(), server.log


def test_from_a_wheel(venv, tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert install_and_serve(venv, wheel)[0]["backend"] == "cpu"


def test_from_a_git_url(venv):
    assert install_and_serve(venv, f"git+{ROOT.as_uri()}")[0]["backend"] == "cpu"


def test_without_a_compiler(venv, monkeypatch):
    monkeypatch.delenv("SHARDLINE_STRICT_BUILD", raising=False)
    monkeypatch.setenv("CXX", "/no/such/compiler")
    info, log = install_and_serve(venv, f"git+{ROOT.as_uri()}")
    assert info["backend"] == "reference" and info["fallbacks"]
    assert "SLOW PATH" in log
