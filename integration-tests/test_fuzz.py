"""No body gets a 5xx or harms a shard: neither schemathesis's, nor the ends of each range."""

import subprocess

import pytest
from servers import BIN, Server

from tests.checkpoints import make_checkpoint


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("tiny"))
    with Server("--model-id", folder, "--max-total-tokens", 96, "--max-restarts", 0) as server:
        yield server


@pytest.mark.parametrize("examples", [8, pytest.param(100, marks=pytest.mark.long)])
def test_schemathesis_finds_no_5xx(tiny, tmp_path, examples):
    options = f"--checks not_a_server_error --seed 1 --max-examples {examples} --phases fuzzing"
    command = [
        BIN / "schemathesis",
        "run",
        *options.split(),
        "--mode=all",
        "--suppress-health-check=all",
    ]
    result = subprocess.run(
        [*command, f"{tiny.url}/api-doc/openapi.json"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    metrics = tiny.metrics()
    assert metrics["tgi_request_success"] > 0 < metrics['tgi_request_failure{err="validation"}']
    assert metrics['tgi_request_failure{err="generation"}'] == 0


TINY = 5e-324


@pytest.mark.parametrize(
    "parameters",
    [
        {"temperature": TINY},
        {"temperature": 1e6, "top_k": 2**70},
        {"top_p": TINY},
        {"typical_p": TINY},
        {"repetition_penalty": 1e-6, "temperature": 1e-6},
        {"repetition_penalty": 1e6, "frequency_penalty": -2, "top_k": 1},
    ],
    ids=str,
)
def test_the_ends_of_tgis_ranges_generate(tiny, parameters):
    reported = {"max_new_tokens": 4, "details": True, "top_n_tokens": 5, "seed": 0}
    response = tiny.client.post(
        "/generate", json={"inputs": "a", "parameters": parameters | reported}
    )
    assert response.status_code == 200, response.text
    assert all(token["logprob"] <= 0 for token in response.json()["details"]["tokens"])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": TINY, "top_p": TINY},
        {"temperature": 2, "min_p": 1, "typical_p": TINY},
        {"logit_bias": dict.fromkeys(range(301), -100), "presence_penalty": 2},
        {"prompt": [0] * 95, "max_tokens": None, "echo": True},
        {"prompt": [300], "max_tokens": 0, "echo": True},
        {"min_tokens": 4, "stop_token_ids": list(range(300)), "seed": -(2**63)},
    ],
    ids=range(6),
)
def test_the_ends_of_openais_ranges_generate(tiny, options):
    body = {"prompt": "a", "max_tokens": 4, "logprobs": 5, "seed": 0} | options
    response = tiny.client.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    assert response.json()["choices"][0]["logprobs"]["tokens"]
