"""This checkout still offers all that each recorded release did. record.py writes the records.

It is observed from outside. If a test here fails, mend the product and leave the record alone.
"""

from pathlib import Path

import pytest
from release.commands import Installation, observe_commands, observe_make, observe_variables
from release.record import digests
from release.serving import observe_servers, results_surface
from release.surface import Surface
from servers import BIN

HERE = Path(__file__).parent
CHECKOUT = Installation(HERE.parents[1], BIN)
RELEASES = sorted(path.parent.name for path in HERE.glob("*/commands.txt"))


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return HERE / request.param


@pytest.fixture(scope="module")
def scratch(release, tmp_path_factory):
    return tmp_path_factory.mktemp(release.name)


@pytest.fixture(scope="module")
def served(release, scratch):
    return observe_servers(CHECKOUT, release, scratch)


def assert_kept(release, name, now):
    recorded = Surface.read(release / f"{name}.txt")
    assert recorded
    if losses := recorded.losses(now):
        pytest.fail("\n".join([f"Since {release.name} ({name}.txt):", *losses]), pytrace=False)


def test_commands_and_their_flags(release):
    recorded = Surface.read(release / "commands.txt")
    modules = sorted({name.split()[2] for name in recorded if name.startswith("python -m ")})
    assert_kept(release, "commands", observe_commands(CHECKOUT, modules))


def test_make_targets(release):
    assert_kept(release, "make", observe_make(CHECKOUT))


def test_the_files_of_the_release_are_unedited(release):
    assert_kept(release, "digests", digests(release))


@pytest.mark.parametrize("name", ["routes", "requests", "replies", "metrics", "logs", "files"])
def test_servers(release, served, name):
    assert_kept(release, name, served[name])


def test_variables_are_read(release, served):
    now = observe_variables(CHECKOUT, Surface.read(release / "commands.txt"))
    now.update(served["variables"])
    assert_kept(release, "variables", now)


def test_benchmark_results_keep_their_fields(release, served, scratch):
    assert results_surface(release / "results").losses(results_surface(scratch)) == []


@pytest.mark.parametrize(
    ("before", "after", "loss"),
    [
        ({"a": 1}, {"a": 2, "b": {"c": 3}}, None),
        ({"a": None, "b": [], "c": 0.5}, {"a": "x", "b": [1], "c": 1}, None),
        ({"a": 1, "b": 2}, {"a": 1}, "reply $ lost b:integer"),
        ({"a": None, "ab": 1}, {"ab": 1}, "reply $ lost a:null"),
        ({"a": 1}, {"a": 1.5}, "reply $ lost a:integer (new: a:number)"),
        ({"a": ["x"]}, {"a": []}, "reply $ lost a[]:string (new: a:array)"),
        ({"a": {"b": 1}}, {"a": {}}, "reply $.a is gone"),
        ({"type": "x"}, {"type": "y"}, "reply $ lost type=x (new: type=y)"),
    ],
)
def test_additions_pass_and_losses_are_named(before, after, loss):
    recorded, now = Surface(), Surface()
    recorded.add_json("reply", before)
    now.add_json("reply", after)
    assert recorded.losses(now) == ([loss] if loss else [])


def test_a_bound_may_only_widen():
    recorded = Surface()
    recorded.add("n", "minimum=1", "maximum=8")
    assert not recorded.losses({"n": {"maximum=9"}})
    assert recorded.losses({"n": {"minimum=2"}}) == ["n lost minimum=1 (new: minimum=2)"]


@pytest.mark.parametrize(
    ("subject", "now", "holds"),
    [
        ("shardline serve --max-stop-sequences", "default=32", True),
        ("shardline serve --max-stop-sequences", "default=3", False),
        ("shardline serve --max-stop-sequences", "optional", False),
        ("text-generation-launcher --max-stop-sequences", "default=32", False),
        ("shardline serve --max-waiting-tokens", "default=32", False),
    ],
)
def test_only_the_default_of_a_limit_on_a_request_may_rise(subject, now, holds):
    recorded = Surface()
    recorded.add(subject, "default=4")
    assert (not recorded.losses({subject: {now}})) == holds
