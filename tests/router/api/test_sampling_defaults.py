"""generation_config.json fills in what a request to /v1 leaves out."""

import json
from dataclasses import replace

import pytest

from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.sampling_defaults import read_sampling_defaults

QWEN3 = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "pad_token_id": 1}
BODY = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]}


def read(folder, values):
    (folder / "generation_config.json").write_text(json.dumps(values))
    return read_sampling_defaults(folder)


@pytest.fixture
def serve(tiny, start_server, tmp_path):
    model, codec = tiny
    return lambda given: start_server(
        (replace(model, sampling_defaults=read(tmp_path, given)), codec)
    )


def sampled(server, path, **body):
    server.ok(path, **body)
    sampling = server.request.sampling
    return sampling.temperature, sampling.top_k, sampling.top_p


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_a_value_that_is_given_wins_even_if_it_is_the_usual_default(serve, path):
    server = serve(QWEN3)
    assert sampled(server, path, **BODY) == (0.6, 20, 0.95)
    assert sampled(server, path, **BODY, temperature=1, top_p=None) == (1, 20, 0.95)
    assert sampled(server, path, **BODY, top_k=0, top_p=1) == (0.6, 0, 1)


def test_a_checkpoint_that_does_not_sample_is_greedy_until_a_request_says_how_to(serve):
    server = serve({"do_sample": False})
    assert sampled(server, "/v1/completions", **BODY) == (0, 0, 1)
    assert sampled(server, "/v1/completions", **BODY, top_p=0.5) == (1, 0, 0.5)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", {"inputs": "Hi", "parameters": {"do_sample": True}}),
        ("/v2/models/tiny/generate", {"text_input": "Hi"}),
        ("/v2/models/tiny/generate", {"text_input": "Hi", "parameters": {"do_sample": True}}),
        ("/v2/models/tiny/generate", {"text_input": "Hi", "parameters": {"chat": True}}),
    ],
)
def test_tgi_and_kserve_keep_their_own_defaults(serve, server, path, body):
    assert sampled(serve(QWEN3), path, **body) == sampled(server, path, **body)


@pytest.mark.parametrize("wrong", [{"top_p": 2}, {"top_k": 1.5}, {"temperature": "0.6"}])
def test_a_value_that_cannot_be_used_is_refused(tmp_path, wrong):
    with pytest.raises(SetupError, match=f"`{next(iter(wrong))}`.*--ignore-generation-config"):
        read(tmp_path, wrong)
