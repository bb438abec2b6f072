"""A request's identity, from its key to the steps that it causes."""

import asyncio

import pytest

from shardline_router.config import KeyConfig
from shardline_router.http.keys import ApiKeys
from shardline_router.http.wire import HttpError
from shardline_router.inference import pipeline
from shardline_router.inference.request import Inference
from shardline_router.scheduling.accounts import Account
from shardline_router.telemetry.request_trace import Identity, RequestTrace
from tests.router.inference.test_pipelines import Doubler, Models, step


def test_a_plain_key_keeps_its_name_and_account_when_others_come_and_go():
    keys = ApiKeys(["first secret", "second"])
    second = keys.identify("bearer second").key
    assert (keys.identify("Bearer first secret").key.name, second.name) == ("key-1", "key-2")
    keys.replace(["third", "second"], [])
    assert (keys.identify("Bearer second").key, keys.identify("", "third").key.name) == (
        second,
        "key-3",
    )
    assert ApiKeys([]).identify("Bearer second") == Identity(None, is_step=False)
    for wrong in ("", "Bearer", "Bearer key-2", "Bearer first secret", "Basic second"):
        with pytest.raises(HttpError, match="wrong API key"):
            keys.identify(wrong)


@pytest.mark.parametrize(
    ("batch", "keys", "seen"),
    [(None, "ab", ["a", "b"]), (4, "aa", ["a"]), (4, "ab", ["batch of outer"])],
)
def test_a_step_inherits_its_key_through_nested_pipelines(monkeypatch, batch, keys, seen):
    models, identities = Models(), []
    accounts = {name: Account(KeyConfig(name=name)) for name in keys}
    monkeypatch.setattr(pipeline, "_load", lambda name, function: Doubler())
    models.add("double", None)
    models.add("inner", (step("double"),))
    models.add("outer", (step("inner"),), max_batch_size=batch)
    monkeypatch.setattr(models["double"], "_reserve", lambda it, _: identities.append(it.identity))

    async def scenario():
        traces = [RequestTrace(identity=Identity(accounts[key])) for key in keys]
        await asyncio.gather(*(models["outer"].infer({"x": 1}, Inference(t)) for t in traces))

    asyncio.run(scenario())
    assert [(key.name, is_step) for key, is_step in identities] == [(name, True) for name in seen]
