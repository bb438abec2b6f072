import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from shardline_router.errors import GenerationError
from tests.router.tokenizers_for_tests import EOS, byte_level

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]


def prompt_of(server, messages, **body):
    return server.ok("/chat_tokenize", messages=messages, **body)["templated_text"]


def test_chat_reply_has_openai_shape(server):
    reply = ChatCompletion.model_validate(server.ok(CHAT, messages=HI, model="anything", n=2))
    assert [(c.index, c.message.content, c.finish_reason) for c in reply.choices] == [
        (0, "Hello there", "stop"),
        (1, "Hello there", "stop"),
    ]
    assert reply.usage.prompt_tokens == len(
        server.ok("/chat_tokenize", messages=HI)["tokenize_response"]
    )
    assert reply.usage.prompt_tokens_details.cached_tokens == 1


def test_chunks_share_an_id_and_name_the_role_once(server):
    chunks = [ChatCompletionChunk.model_validate(e) for e in server.events(CHAT, messages=HI, n=2)]
    assert len({chunk.id for chunk in chunks}) == 1
    for index in (0, 1):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + ["stop"]
        assert "".join(choice.delta.content for choice in own) == "Hello there"


@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": "a"})]
)
def test_usage_is_streamed_only_on_request(server, path, body):
    assert not any("usage" in event for event in server.events(path, **body))
    *chunks, last = server.events(path, **body, stream_options={"include_usage": True})
    assert all(chunk["usage"] is None for chunk in chunks)
    assert (last["choices"], last["usage"]) == ([], server.ok(path, **body)["usage"])
    running = server.events(path, **body, stream_options={"continuous_usage_stats": True})
    assert [e["usage"]["completion_tokens"] for e in running] == list(range(1, len(running) + 1))


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_content_parts_make_the_same_prompt_as_a_string(server, role):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    from_parts = prompt_of(server, [{"role": role, "content": parts}])
    assert from_parts == prompt_of(server, [{"role": role, "content": "one\ntwo"}])
    assert "one\ntwo" in from_parts
    assert "developer" not in from_parts


def test_template_options(server):
    assert prompt_of(server, HI, chat_template_kwargs={"opening": "So"}).endswith("assistant\nSo")
    assert prompt_of(server, HI, add_generation_prompt=False) == "<s>user\nHi</s>\n"
    begun = [*HI, {"role": "assistant", "content": "Well"}]
    assert prompt_of(server, begun).endswith("Well</s>\n<s>assistant\n")
    assert prompt_of(server, begun, continue_final_message=True).endswith("assistant\nWell")


@pytest.mark.parametrize(
    ("body", "field", "value"),
    [
        ({"top_p": 1}, "top_p", 1),
        ({"top_p": 0}, "temperature", 0),
        ({"temperature": 0}, "temperature", 0),
        ({"temperature": None}, "temperature", 1),
        ({"presence_penalty": 0}, "repetition_penalty", 1),
        ({"presence_penalty": -2}, "presence_penalty", -2),
        ({"frequency_penalty": 0.5}, "frequency_penalty", 0.5),
        ({"top_k": -1}, "top_k", 0),
        ({"top_k": 7.0}, "top_k", 7),
        ({"min_p": 0.1}, "min_p", 0.1),
        ({"min_tokens": 2}, "min_new_tokens", 2),
        ({"logit_bias": {"7": -100}}, "logit_bias", {7: -100}),
        ({"stop_token_ids": [9]}, "end_ids", {9, EOS}),
        ({"stop_token_ids": [9], "ignore_eos": True, "max_tokens": 3}, "end_ids", {9}),
        ({"logprobs": True, "top_p": 0.1}, "logprobs", "raw"),
    ],
)
def test_sampling_fields_have_openai_meaning(server, body, field, value):
    server.ok(CHAT, messages=HI, **body)
    assert getattr(server.request.sampling, field) == value


def test_length_limits_and_their_defaults(server):
    def limit(path, **body):
        server.ok(path, **body)
        return server.request.candidates[0].max_new_tokens

    assert limit(COMPLETIONS, prompt="a") == 16
    assert limit(CHAT, messages=HI, max_tokens=3, max_completion_tokens=5) == 5
    filled = limit(CHAT, messages=HI, max_tokens=None)
    assert filled + len(server.request.candidates[0].prompt_ids) == 1200


def test_seeds(server):
    def seeds(**body):
        server.ok(COMPLETIONS, prompt="a", n=2, **body)
        return [candidate.seed for candidate in server.request.candidates]

    assert seeds(seed=0) == seeds(seed=0)
    assert len({*seeds(seed=0), *seeds(seed=1), *seeds(), *seeds()}) == 8
    assert seeds(seed=-2)[0] == 2**64 - 2
    assert seeds(seed=-1) != seeds(seed=-1)


@pytest.mark.parametrize("limit", range(1, 9))
def test_a_stop_string_never_leaks(server, limit):
    server.engine.script = " 5, 6, 7, 8"
    body = {"prompt": "1, 2, 3, 4,", "stop": " 6, 7", "max_tokens": limit}
    said = byte_level().decode(server.engine.codec.encode(" 5, 6, 7, 8", False).ids[:limit])
    expected = said.partition(" 6, 7")[0]
    assert "".join(e["choices"][0]["text"] for e in server.events(COMPLETIONS, **body)) == expected
    (choice,) = server.ok(COMPLETIONS, **body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (
        expected,
        "length" if said == expected else "stop",
    )


def test_choices_are_numbered_by_prompt_then_sample(server):
    reply = Completion.model_validate(server.ok(COMPLETIONS, prompt=["a", "b"], n=2, echo=True))
    assert [(c.index, c.text[0]) for c in reply.choices] == list(enumerate("aabb"))
    assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (2, 2)


def test_best_of_keeps_the_likeliest(server):
    reply = server.ok(COMPLETIONS, prompt="a", best_of=3, n=2, logprobs=0, max_tokens=1)
    assert [c["logprobs"]["token_logprobs"] for c in reply["choices"]] == [[-1 / 4], [-1 / 3]]
    assert reply["usage"]["completion_tokens"] == 3


def test_scoring_gives_one_entry_for_each_token_even_an_end_token(server):
    server.engine.script = ""
    body = {"prompt": [[70, 71, 72], [70]], "echo": True, "logprobs": 1, "max_tokens": 1}
    long, short = (choice["logprobs"] for choice in server.ok(COMPLETIONS, **body)["choices"])
    assert long["token_logprobs"] == [None, -1, -2, -0.5]
    assert long["tokens"] == ["c", "d", "e", "</s>"]
    assert long["top_logprobs"][:2] == [None, {"e": -0.1, "d": -1}]
    assert (long["text_offset"], len(short["tokens"])) == ([0, 1, 2, 3], 2)
    assert server.events(COMPLETIONS, **body)[0]["choices"][0]["logprobs"] == long


def test_zero_tokens_is_pure_scoring(server):
    reply = server.ok(COMPLETIONS, prompt="The cat", echo=True, logprobs=0, max_tokens=0)
    (choice,) = reply["choices"]
    assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == "The cat"
    assert (choice["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 0)


def test_offsets_skip_a_bos_that_the_client_did_not_write(start_server, tiny_pieces):
    server = start_server(tiny_pieces)
    server.engine.script = "sat on"
    (choice,) = server.ok(COMPLETIONS, prompt="The cat", echo=True, logprobs=0)["choices"]
    assert choice["text"] == "The cat sat on"
    assert choice["logprobs"]["text_offset"] == [0, 0, 3, 7, 11, 14]


def test_chat_logprobs_carry_the_bytes_of_split_characters(server):
    server.engine.script = "a🦉"
    reply = ChatCompletion.model_validate(
        server.ok(CHAT, messages=HI, logprobs=True, top_logprobs=4)
    )
    entries = reply.choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes) == "a🦉".encode()
    assert {len(entry.top_logprobs) for entry in entries} == {4}


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (CHAT, {"top_p": 2}, "top_p"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": IMAGE}, "messages"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": HI * 2049}, "messages"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"top_logprobs": 6, "logprobs": True}, "top_logprobs"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"cat": 1}}, "logit_bias.cat"),
        (CHAT, {"stop_token_ids": [-1]}, "stop_token_ids"),
        (CHAT, {"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        (CHAT, {"min_tokens": 5, "response_format": {"type": "json_object"}}, "min_tokens"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"functions": [{"name": "old"}]}, "functions"),
        (CHAT, {"function_call": "auto"}, "function_call"),
        (CHAT, {"audio": {"voice": "alloy"}}, "audio"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"messages": [HI[0] | {"function_call": {}}]}, "messages[0].function_call"),
        (CHAT, {"modalities": ["audio"]}, "modalities[0]"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [[1], []]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, 99999]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[1]"),
        (COMPLETIONS, {"prompt": ["a"] * 50}, "prompt"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"best_of": 1, "n": 2}, "best_of"),
    ],
)
def test_bad_input_is_a_400_before_any_event(server, path, body, param):
    response = server.post(path, **{"messages": HI, "prompt": "a", "stream": True} | body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param
    assert f"`{param}`" in error["message"]


def test_a_long_prompt_has_the_code_and_the_words_that_clients_look_for(server):
    error = server.post(COMPLETIONS, prompt=[5] * 1001).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "this model's maximum context length is" in error["message"].lower()


def test_a_failed_stream_ends_with_an_error_event(server):
    server.engine.fail_at = (1, GenerationError("the logits are not finite"))
    assert server.events(CHAT, messages=HI)[-1]["error"]["message"] == "the logits are not finite"


def test_models(server):
    (card,) = server.http.get("/v1/models").json()["data"]
    assert Model.model_validate(card).id == "tests/tiny"
    assert server.http.get("/v1/models/tests%2Ftiny").json() == card
    assert server.http.get("/v1/models/other").json()["error"]["code"] == "model_not_found"
