"""The real Codex CLI, with examples/codex/config.toml. `make test-codex` installs it."""

import json
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from servers import Server

from tests.router.agent_model import agent_model, call, prompt_of
from tests.router.fake_engine import LIMITS, FakeServer

pytestmark = pytest.mark.long

CONFIG = Path(__file__).parents[1] / "examples/codex/config.toml"
PATCH = '*** Begin Patch\n*** Add File: hello.py\n+print("héllo\\n")\n*** End Patch\n'
KNOWN_MODEL = "gpt-5.5"  # Codex offers apply_patch only to models that it knows


@pytest.fixture
def codex(tmp_path):
    """Runs one task in an empty folder, and returns Codex's events."""
    installed = Path(os.environ["CODEX_PREFIX"])

    def run(server, task, *settings):
        config = CONFIG.read_text().replace("http://127.0.0.1:3000", server.url)
        (Path(home) / "config.toml").write_text(config)
        command = [installed / "node_modules/.bin/codex", "exec", "--json", "--skip-git-repo-check"]
        command += ["--sandbox", "workspace-write"]
        retries = (f"model_providers.shardline.{of}_max_retries=0" for of in ("request", "stream"))
        # The scripted model spends a token on most letters, and Codex would compact at once.
        for setting in ("model_context_window=200000", *retries, *settings):
            command += ["--config", setting]
        result = subprocess.run(
            [*command, task],
            cwd=tmp_path,
            env={"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        print(result.stdout, result.stderr)
        return [json.loads(line) for line in result.stdout.splitlines()]

    with tempfile.TemporaryDirectory(dir=installed) as home:  # Codex wants its home outside /tmp
        yield run


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with FakeServer(*agent_model(tmp_path_factory.mktemp("thinker"))) as server:
        yield server


def play(server, monkeypatch, *replies):
    """The model gives these replies in turn."""
    engine, left = server.engine, iter(replies)
    engine.reset()
    engine.limits = replace(LIMITS, max_input_tokens=90_000, max_total_tokens=100_000)
    reserve = engine.reserve

    def reserve_with_next_reply(*arguments):
        engine.script = next(left)
        return reserve(*arguments)

    monkeypatch.setattr(engine, "reserve", reserve_with_next_reply)


def said(events):
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    return [item["text"] for item in items if item["type"] == "agent_message"]


def test_codex_runs_a_command_and_sends_back_the_reasoning(codex, scripted, monkeypatch):
    turn = "<think>I will ask the shell.</think>" + call("exec_command", cmd="expr 1200 + 34")
    play(scripted, monkeypatch, turn, "Done.")
    assert said(codex(scripted, "Add the numbers.")) == ["Done."]
    assert "1234" in prompt_of(scripted).split(turn)[1]


def test_codex_calls_a_tool_in_a_namespace(codex, scripted, monkeypatch):
    turn = call("goals__get_goal")
    play(scripted, monkeypatch, turn, "Done.")
    assert said(codex(scripted, "What is the goal?")) == ["Done."]
    assert '"goal":null' in prompt_of(scripted).split(turn)[1]


def test_codex_searches_for_a_tool(codex, scripted, monkeypatch):
    play(scripted, monkeypatch, call("tool_search", query="goal"), call("goals__get_goal"), "Done.")
    assert said(codex(scripted, "What is the goal?", f"model={KNOWN_MODEL}")) == ["Done."]
    assert '"goal":null' in prompt_of(scripted)


def test_codex_offers_its_tools_in_an_item_and_runs_a_script(codex, scripted, monkeypatch):
    turn = call("exec", input="text(1200 + 34)")
    play(scripted, monkeypatch, turn, "Done.")
    assert said(codex(scripted, "Add the numbers.", "model=gpt-5.6-sol")) == ["Done."]
    assert "1234" in prompt_of(scripted).split(turn)[1]


def test_codex_applies_a_patch(codex, scripted, monkeypatch, tmp_path):
    play(scripted, monkeypatch, call("apply_patch", input=PATCH), "Done.")
    assert said(codex(scripted, "Write hello.py.", f"model={KNOWN_MODEL}")) == ["Done."]
    assert (tmp_path / "hello.py").read_text() == 'print("héllo\\n")\n'


def test_a_patch_outside_codexs_grammar_cannot_be_written(codex, scripted, monkeypatch):
    play(scripted, monkeypatch, call("apply_patch", input=PATCH.replace("+print", "print")))
    last = codex(scripted, "Write hello.py.", f"model={KNOWN_MODEL}")[-1]
    assert last["type"] == "turn.failed" and "the grammar forbids" in last["error"]["message"]


def test_codex_talks_to_a_real_model(codex, tmp_path):
    """Codex's own instructions are longer than the default model's context."""
    (instructions := tmp_path / "instructions.md").write_text("You are a coding agent. Be brief.")
    settings = ("features.multi_agent=false", "features.goals=false")
    with Server() as server:
        events = codex(server, "Say hello.", f"model_instructions_file={instructions}", *settings)
        assert events[-1]["type"] == "turn.completed" and said(events)
        generated = server.metrics()["tgi_request_generated_tokens_sum"]
    assert events[-1]["usage"]["output_tokens"] == generated
