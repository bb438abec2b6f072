"""A request's identity, from its key to the steps that it causes."""

import asyncio

import pytest

from shardline_router.http.keys import ApiKeys
from shardline_router.http.wire import HttpError
from shardline_router.inference import pipeline
from shardline_router.inference.request import Inference
from shardline_router.telemetry.request_trace import Identity, RequestTrace
from tests.router.inference.test_pipelines import Doubler, Models, step


def test_a_key_is_known_by_its_position_alone():
    keys = ApiKeys(["first secret", "second"])
    assert keys.identify("Bearer first secret") == Identity("key-1", is_step=False)
    assert keys.identify("bearer second") == Identity("key-2", is_step=False)
    assert ApiKeys([]).identify("Bearer second") == Identity(None, is_step=False)
    for wrong in ("", "Bearer", "Bearer key-1", "Basic second"):
        with pytest.raises(HttpError, match="wrong API key"):
            keys.identify(wrong)


@pytest.mark.parametrize(
    ("batch", "keys", "seen"),
    [(None, "ab", ["a", "b"]), (4, "aa", ["a"]), (4, "ab", [None])],
)
def test_a_step_inherits_its_key_through_nested_pipelines(monkeypatch, batch, keys, seen):
    models, identities = Models(), []
    monkeypatch.setattr(pipeline, "_load", lambda name, function: Doubler())
    models.add("double", None)
    models.add("inner", (step("double"),))
    models.add("outer", (step("inner"),), max_batch_size=batch)
    monkeypatch.setattr(models["double"], "_reserve", lambda it, _: identities.append(it.identity))

    async def scenario():
        traces = [RequestTrace(identity=Identity(key)) for key in keys]
        await asyncio.gather(*(models["outer"].infer({"x": 1}, Inference(t)) for t in traces))

    asyncio.run(scenario())
    assert identities == [Identity(key, is_step=True) for key in seen]
