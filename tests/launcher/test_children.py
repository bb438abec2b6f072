"""Real child processes: what they are given, and that none is left behind."""

import asyncio
import json
import os
import signal
import sys
from contextlib import ExitStack
from functools import partial

import psutil
import pytest

from shardline_launcher.config.parsing import without_secrets
from shardline_launcher.processes.control import Message
from shardline_launcher.processes.process import Child
from shardline_launcher.processes.spare import Spare
from shardline_proto.flags import LogFlags


def report(numbers, control):
    found = [int(os.pread(number, 9, 0)) for number in numbers], "colorsys" in sys.modules
    control.sendall(Message("answer", text=json.dumps(found)).encode())


async def answer_of(child, numbers=()):
    child.assign("child", partial(report, numbers), LogFlags(json_output=True), numbers)
    message = await child.channel.receive()
    assert await child.ending() is None
    await child.kill()
    return json.loads(message.text)


async def started_spare(module):
    await (spare := Spare()).start(module)
    return spare


@pytest.fixture(autouse=True)
def importable(monkeypatch, pytestconfig, tmp_path):
    monkeypatch.setenv("PYTHONPATH", f"{pytestconfig.rootpath}:{tmp_path}")
    monkeypatch.setattr("shardline_launcher.processes.spare.numa_nodes", lambda: [{0}])


@pytest.mark.parametrize("count", [0, 3, 300])
def test_files_opened_after_a_child_began_keep_their_numbers(count, tmp_path):
    """The first takes the number under which the child has its channel."""

    async def scenario():
        child = await Child.spawn("child", os.environ)
        with ExitStack() as stack:
            paths = [tmp_path / str(index) for index in range(count)]
            for path in paths:
                path.write_text(path.name)
            numbers = [stack.enter_context(path.open()).fileno() for path in paths]
            return await answer_of(child, numbers)

    assert asyncio.run(scenario()) == [list(range(count)), False]


@pytest.mark.parametrize(("module", "imported"), [("colorsys", True), ("no_such_module", False)])
def test_a_spare_has_imported_what_it_could_and_is_taken_once(module, imported, monkeypatch):
    monkeypatch.setenv("API_KEY", "secret")

    async def scenario():
        spare = await started_spare(module)
        child = await spare.take(without_secrets(os.environ))
        assert await spare.take(without_secrets(os.environ)) is None
        assert "API_KEY" not in psutil.Process(child.pid).environ()
        return await answer_of(child)

    assert asyncio.run(scenario()) == [[], imported]


def test_a_spare_ends_if_a_shard_needs_other_variables():
    async def scenario():
        before = set(psutil.Process().children())
        spare = await started_spare("colorsys")
        (process,) = set(psutil.Process().children()) - before
        assert await spare.take(without_secrets(os.environ) | {"CUDA_VISIBLE_DEVICES": "7"}) is None
        return process

    assert not asyncio.run(scenario()).is_running()


def test_a_spare_that_has_died_is_not_taken():
    async def scenario():
        spare = await started_spare("colorsys")
        os.kill(spare._child.pid, signal.SIGKILL)
        await spare._child.ending()
        return await spare.take(without_secrets(os.environ))

    assert asyncio.run(scenario()) is None


def test_a_spare_outlasts_a_reload_and_its_warnings_keep_to_the_format(tmp_path, capfd):
    lines = (
        "import os, signal, warnings",
        "os.kill(os.getpid(), signal.SIGHUP)",
        "warnings.warn('w')",
    )
    (tmp_path / "troubled.py").write_text("\n".join(lines))

    async def scenario():
        spare = await started_spare("troubled")
        return await answer_of(await spare.take(without_secrets(os.environ)))

    assert asyncio.run(scenario()) == [[], False]
    assert "UserWarning: w" in str(json.loads(capfd.readouterr().err))


def test_a_child_without_a_job_ends_quietly_with_its_launcher(capfd):
    async def scenario():
        child = await Child.spawn("child", os.environ, "colorsys")
        child._process.stdin.close()  # as the launcher's death would
        ending = await child.ending()
        await child.kill()
        return ending

    assert asyncio.run(scenario()) is None
    assert capfd.readouterr().err == ""
