import gc

import pytest
from tokenizers import processors

from shardline_router.chat.codec import Codec
from shardline_router.errors import GenerationError, Overloaded, QueueTimeout
from tests.router.tokenizers_for_tests import BOS, EOS, sentence_piece, write_model


def generate(server, inputs="The cat", **parameters):
    return server.ok("/generate", inputs=inputs, parameters=parameters)


def test_generate_returns_only_the_text_unless_asked(server):
    assert generate(server) == {"generated_text": "Hello there"}
    assert server.request.sampling.logprobs == "none"
    assert server.engine.outcomes == ["success"]


def test_details_count_the_end_token_that_the_text_omits(server):
    details = generate(server, details=True, top_n_tokens=2)["details"]
    assert details["tokens"][-1] == {"id": EOS, "text": "</s>", "logprob": -0.5, "special": True}
    assert "".join(token["text"] for token in details["tokens"][:-1]) == "Hello there"
    assert details["generated_tokens"] == len(details["tokens"]) == len(details["top_tokens"])
    assert [token["logprob"] for token in details["top_tokens"][0]] == [-0.5, -1.5]
    assert (details["finish_reason"], details["seed"], details["prefill"]) == (
        "eos_token",
        None,
        [],
    )
    assert server.request.sampling.logprobs == "processed"


def test_an_end_token_in_the_last_place_reports_length(server):
    count = generate(server, details=True)["details"]["generated_tokens"]
    assert (
        generate(server, details=True, max_new_tokens=count)["details"]["finish_reason"] == "length"
    )


def test_stop_text_stays_even_when_it_ends_inside_a_token(server):
    server.engine.script = "The cat sat on the mat"
    reply = generate(server, stop=["t sa"], details=True)
    assert reply["generated_text"] == "The cat sa"
    assert reply["details"]["finish_reason"] == "stop_sequence"


def test_stream_numbers_its_events_and_ends_with_the_whole_text(server):
    events = server.events("/generate_stream", inputs="The cat", parameters={"details": True})
    assert [event["index"] for event in events] == list(range(1, len(events) + 1))
    assert all(event["generated_text"] is event["details"] is None for event in events[:-1])
    assert events[-1]["generated_text"] == "Hello there"
    assert events[-1]["details"] == {
        "finish_reason": "eos_token",
        "generated_tokens": len(events),
        "seed": None,
        "input_length": len(server.request.candidates[0].prompt_ids),
        "cached_tokens": 1,
    }


def test_root_answers_in_a_list_with_the_prompt(server):
    assert server.ok("/", inputs="Oh ") == [{"generated_text": "Oh Hello there"}]
    assert server.events("/", inputs="Oh ")[-1]["generated_text"] == "Oh Hello there"
    short = server.ok("/", inputs="Oh ", parameters={"return_full_text": False})
    assert short == [{"generated_text": "Hello there"}]


@pytest.mark.parametrize(
    ("parameters", "temperature"),
    [
        (None, 1),
        ({}, 0),
        ({"temperature": 1.0}, 0),
        ({"temperature": 0.5, "do_sample": False}, 0.5),
        ({"top_k": 3}, 1),
        ({"top_p": 1.0}, 1),
        ({"typical_p": 0.5}, 1),
        ({"do_sample": True}, 1),
    ],
)
def test_when_tgi_samples(server, parameters, temperature):
    server.ok("/generate", inputs="a", parameters=parameters)
    assert server.request.sampling.temperature == temperature


def test_parameters_reach_the_engine(server):
    reply = generate(
        server, top_k=2**40, top_p=0.3, typical_p=0.4, repetition_penalty=1.2,
        frequency_penalty=0.7, seed=2**64 - 1, priority=-3, cache_salt="tenant", details=True,
    )  # fmt: skip
    sampling, (candidate,) = server.request.sampling, server.request.candidates
    assert (sampling.top_k, sampling.top_p, sampling.typical_p) == (0, 0.3, 0.4)
    assert (sampling.repetition_penalty, sampling.share_penalty) == (1.2, 0.7)
    assert (server.request.priority, server.request.cache_salt) == (-3, "tenant")
    assert reply["details"]["seed"] == candidate.seed == 2**64 - 1
    assert len(candidate.prompt_ids) + candidate.max_new_tokens == 1200


def test_truncate_keeps_the_last_tokens_and_the_whole_text(server):
    reply = generate(server, "x" * 2000 + " The cat", truncate=2, return_full_text=True)
    last = server.engine.codec.encode("x The cat", False).ids[-2:]
    assert list(server.request.candidates[0].prompt_ids) == last
    assert reply["generated_text"].startswith("x" * 2000)


@pytest.mark.parametrize("frame", ["$A", "<s> $A", "$A </s>", "<s> $A </s>", "<s> <s> $A </s>"])
def test_truncate_keeps_the_special_tokens_as_the_library_does(start_server, tmp_path, frame):
    oracle, added = sentence_piece(), len(frame.split()) - 1
    specials = [("<s>", BOS), ("</s>", EOS)]
    oracle.post_processor = processors.TemplateProcessing(frame, special_tokens=specials)
    model = write_model(tmp_path, oracle)
    server = start_server((model, Codec.load(model)))
    for text in ("The cat sat on the mat", "<s>The cat</s>"):
        for length in range(max(added, 1), 11):
            generate(server, text, truncate=length, max_new_tokens=1)
            oracle.enable_truncation(length, direction="left")
            assert list(server.request.candidates[0].prompt_ids) == oracle.encode(text).ids
    for length in range(1, added):  # where the library gives up, and cuts nothing
        response = server.post("/generate", inputs="The cat", parameters={"truncate": length})
        assert response.status_code == 422
        assert f"`truncate` must be at least {added}" in response.json()["error"]


def test_best_of_returns_the_likeliest_and_lists_the_others(server):
    details = generate(server, best_of=3, do_sample=True, details=True)["details"]
    ranked = [details, *details["best_of_sequences"]]
    assert [entry["tokens"][0]["logprob"] for entry in ranked] == [-1 / 4, -1 / 3, -1 / 2]
    assert len({entry["seed"] for entry in ranked}) == 3


def test_decoder_input_details_fill_prefill(server):
    prefill = generate(server, "The 🦉 sat", decoder_input_details=True)["details"]["prefill"]
    assert "".join(token["text"] for token in prefill) == "The 🦉 sat"
    assert [token["logprob"] for token in prefill[:3]] == [None, -1, -2]


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"temperature": 0}, ["`parameters.temperature`", "greater than 0", "Given: 0"]),
        ({"top_p": 2}, ["`parameters.top_p`", "1", "Given: 2"]),
        ({"max_new_tokens": 0}, ["max_new_tokens`", "Given: 0"]),
        ({"max_new_tokens": 1.5}, ["max_new_tokens`", "integer", "Given: 1.5"]),
        ({"max_new_tokens": True}, ["max_new_tokens`", "integer", "Given: true"]),
        ({"max_new_tokens": 1200}, ["`max_new_tokens`", "1200 (--max-total-tokens)", "1 + 1200"]),
        ({"stop": list("abcde")}, ["`stop`", "4 (--max-stop-sequences)", "Given: 5"]),
        ({"stop": ["a", ""]}, ["`parameters.stop[1]`", "at least 1 character"]),
        ({"stop": "a" * 1025}, ["stop`", "1024", "1025"]),
        ({"stop": 3}, ["stop` must be a valid list or a valid string"]),
        ({"top_n_tokens": 6}, ["`top_n_tokens`", "5", "Given: 6"]),
        ({"truncate": 1001}, ["`truncate`", "1000", "Given: 1001"]),
        ({"best_of": 40, "do_sample": True}, ["`best_of`", "3", "Given: 40"]),
        ({"best_of": 2}, ["`best_of`", "sampling"]),
        ({"best_of": 2, "do_sample": True, "seed": 1}, ["`best_of`", "`seed`"]),
        ({"best_of": 2, "do_sample": True}, ["`best_of`", "streamed"]),
        ({"decoder_input_details": True}, ["`decoder_input_details`", "streamed"]),
        ({"adapter_id": "lora"}, ["`adapter_id`"]),
        ({"priority": 101}, ["priority`", "100", "Given: 101"]),
        ({"grammar": {"type": "banana"}}, ["`parameters.grammar.type`", 'Given: "banana"']),
        ({"grammar": {"type": "json", "value": {"type": "banana"}}}, ["`grammar`", "banana"]),
        ({"grammar": {"type": "regex", "value": "(a"}}, ["`grammar`", "unclosed group"]),
    ],
)
def test_a_stream_refuses_bad_parameters_with_a_status(server, parameters, words):
    response = server.post("/generate_stream", inputs="a", parameters=parameters)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    for word in ["Input validation error: ", *words]:
        assert word in response.json()["error"]
    assert server.engine.outcomes == ["validation"]


def test_a_long_prompt_is_refused_with_its_length(server):
    error = server.post("/generate", inputs="\x01" * 1001).json()["error"]
    assert "`inputs` must have at most 1000 tokens (--max-input-tokens). Given: 1001" in error
    server.ok("/generate", inputs="\x01" * 1000)


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_overload_comes_before_validation(server, path):
    server.engine.places = 16
    response = server.post(path, inputs="a", parameters={"top_p": 5})
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert response.json()["error_type"] == "overloaded"


def test_a_queue_timeout_is_a_status_for_a_stream(server):
    server.engine.admission_error = QueueTimeout("waited too long")
    assert server.post("/generate_stream", inputs="a").status_code == 503


def test_a_failure_is_a_status_or_the_last_event(server):
    server.engine.fail_at = (1, GenerationError("the logits are not finite"))
    assert server.post("/generate", inputs="a").status_code == 424
    first, last = server.events("/generate_stream", inputs="a")
    assert (first["index"], last["error_type"]) == (1, "generation")
    assert server.engine.outcomes == ["generation"] * 2


def test_overload_is_said_once(server):
    server.engine.places = server.engine.limits.max_concurrent_requests
    reply = server.post("/generate", inputs="a").json()
    assert reply == {"error": "Model is overloaded: no place", "error_type": "overloaded"}


def test_timing_headers(server):
    response = server.post("/generate", inputs="猫 é", parameters={"max_new_tokens": 2})
    assert {name: value for name, value in response.headers.items() if name[:2] == "x-"} == {
        "x-compute-type": "2-Some-CPU",
        "x-compute-characters": "3",
        "x-compute-time": "0.433",
        "x-total-time": "433",
        "x-validation-time": "2",
        "x-queue-time": "30",
        "x-inference-time": "400",
        "x-time-per-token": "200",
        "x-prompt-tokens": str(len(server.request.candidates[0].prompt_ids)),
        "x-generated-tokens": "2",
        "x-cached-tokens": "1",
        "x-request-id": response.headers["x-request-id"],
    }


def test_tokenize_counts_bytes_and_adds_special_tokens(start_server, tiny_pieces):
    text = "é cat 🦉."
    tokens = start_server(tiny_pieces).ok("/tokenize", inputs=text)
    assert tokens[0] == {"id": BOS, "text": "", "start": 0, "stop": 0}
    assert all(text.encode()[t["start"] : t["stop"]].decode() == t["text"] for t in tokens)
    assert (tokens[-1]["text"], tokens[-1]["stop"]) == (".", len(text.encode()))


def test_invocations_picks_the_route_by_the_body(server):
    assert server.ok("/invocations", inputs="a")[0]["generated_text"] == "aHello there"
    assert server.ok("/invocations", prompt="a")["object"] == "text_completion"
    chat = server.ok("/invocations", messages=[{"role": "user", "content": "a"}])
    assert chat["object"] == "chat.completion"
    assert server.post("/invocations", messages=[]).json()["error"]["param"] == "messages"
    assert server.post("/invocations").status_code == 422


def test_info_has_the_fields_of_both_versions(server):
    fields = """model_id model_sha model_pipeline_tag max_concurrent_requests max_best_of
        max_stop_sequences max_input_tokens max_total_tokens validation_workers router version sha
        max_client_batch_size docker_label max_input_length model_dtype model_device_type
        waiting_served_ratio max_batch_total_tokens max_waiting_tokens max_batch_size"""
    info = server.http.get("/info").json()
    assert set(fields.split()) <= info.keys()
    assert (info["max_input_length"], info["num_shard"]) == (1000, 2)


def test_a_refusal_keeps_none_of_its_frames(server):
    """They would hold its body in a cycle, and under overload the collector would pause streams."""
    server.engine.places = 16
    gc.collect()
    gc.disable()
    try:
        assert server.post("/generate", inputs="a").status_code == 429
        assert not [
            each for each in gc.get_objects() if type(each) is Overloaded and each.__traceback__
        ]
    finally:
        gc.enable()
