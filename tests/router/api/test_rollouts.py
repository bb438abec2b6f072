"""The shapes of vLLM's fields for rollouts. integration-tests/test_rollouts.py has their values."""

import pytest

from tests.router.tokenizers_for_tests import EOS

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "tell_the_time"}}


@pytest.mark.parametrize(
    ("path", "fields"),
    [(CHAT, {"messages": HI, "logprobs": True}), (COMPLETIONS, {"prompt": "Hi", "logprobs": 0})],
)
def test_ids_come_whole_or_streamed_each_with_its_logprob(agent, path, fields):
    fields |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = agent.ok(path, **fields)
    [choice], ids = reply["choices"], [*agent.engine.codec.encode("Hello there", False).ids, EOS]
    prompt_ids = list(agent.request.candidates[0].prompt_ids)
    assert (reply if path == CHAT else choice)["prompt_token_ids"] == prompt_ids
    assert choice["token_ids"] == ids
    table = choice["logprobs"]
    labels = [entry["token"] for entry in table["content"]] if path == CHAT else table["tokens"]
    assert labels == [f"token_id:{id}" for id in ids]

    events = agent.events(path, **fields)
    assert [id for event in events for id in event["choices"][0]["token_ids"]] == ids
    found = [(e if path == CHAT else e["choices"][0]).get("prompt_token_ids") for e in events]
    assert found == [prompt_ids, *[None] * (len(ids) - 1)]


@pytest.mark.parametrize(("for_prompt", "for_output"), [(0, 3), (3, 1), (2, 2)])
def test_the_prompt_and_the_output_each_get_their_own_count(agent, for_prompt, for_output):
    fields = {"prompt_logprobs": for_prompt, "logprobs": for_output}
    [choice] = agent.ok(COMPLETIONS, prompt=[40, 50], **fields)["choices"]
    first, second = choice["prompt_logprobs"]
    assert first is None
    assert list(second) == [str(50 + place) for place in range(for_prompt + 1)]
    assert [entry["rank"] for entry in second.values()][1:] == list(range(1, for_prompt + 1))
    assert second["50"]["logprob"] == -1
    assert len(choice["logprobs"]["top_logprobs"][0]) == for_output


def test_a_trainer_shows_tools_that_it_does_not_want_parsed(agent):
    def prompt(**fields):
        agent.ok(CHAT, messages=HI, tools=[TOOL], **fields)
        return agent.request.candidates[0].prompt_ids

    with_tools = prompt()
    assert prompt(tool_choice="none") != with_tools
    assert prompt(tool_choice="none", return_token_ids=True) == with_tools
    assert agent.request.grammar is None


@pytest.mark.parametrize("tokens", [[-1], [10**9], "Hi", None])
def test_detokenize_names_what_is_wrong(agent, tokens):
    response = agent.post("/detokenize", tokens=tokens)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tokens")
