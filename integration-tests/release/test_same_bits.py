"""SmolLM2's tokens and logprobs are the release's. `make test-release` runs this.

The release, which is built from git, took its rotary tables and its softmax from torch, whose last
bits depend on the processor. So it is made to take both in float64. Its logits then have today's
bits, and a logprob may differ by the rounding of our own softmax.
"""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from servers import BIN, SMOL, Server

RELEASE = "0761b7d"
ROUNDED_BY_TORCH = re.compile(r"\.(cos|sin)\(\)|\.log_softmax\(-1\)")
SOFTMAX_ROUNDING = 1e-5
ROOT = Path(__file__).parents[2]
pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

SHORT = "The lighthouse keeper opened the door and"
LONG = "Café, 東京, naïve: " + " ".join(f"{n} squared is {n * n}." for n in range(1, 25))
MESSAGES = [
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": "Why is the sky blue?"},
]
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.4}


def completion(prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 24, "ignore_eos": True, "logprobs": 5}
    return "/v1/completions", body | fields


def chat(**fields):
    body = {"messages": MESSAGES, "max_tokens": 24, "logprobs": True, "top_logprobs": 5}
    return "/v1/chat/completions", body | fields


def generate(**parameters):
    parameters |= {"max_new_tokens": 24, "details": True, "top_n_tokens": 3}
    return "/generate", {"inputs": SHORT, "parameters": parameters}


REQUESTS = {
    "greedy": completion(SHORT, temperature=0),
    "prompt logprobs": completion(LONG, temperature=0, echo=True),
    "cached prefix": completion(f"{LONG} 25 squared is", temperature=0),
    "two samples": completion(SHORT, seed=1, n=2),
    "top_k and top_p": completion(SHORT, seed=2, temperature=0.8, top_k=40, top_p=0.9),
    "min_p and typical_p": completion(SHORT, seed=3, temperature=1.3, min_p=0.02, typical_p=0.8),
    "penalties": completion(SHORT, seed=4, presence_penalty=0.6, logit_bias={"28": 3}, **PENALTIES),
    "greedy chat": chat(temperature=0),
    "sampled chat": chat(seed=5, temperature=0.7, top_p=0.95),
    "TGI greedy": generate(decoder_input_details=True),
    "TGI sampled": generate(seed=6, temperature=0.9, top_k=50, typical_p=0.9, **PENALTIES),
}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return build(tmp_path_factory.mktemp(RELEASE))


def build(folder):
    """Into an environment that borrows this one's libraries, so that only Shardline differs."""
    archive, source, venv = folder / "source.tar", folder / "source", folder / "venv"
    pip = (sys.executable, "-m", "pip", "--quiet")
    environment = os.environ | {"SHARDLINE_STRICT_BUILD": "1"}

    def run(*command):
        subprocess.run(command, env=environment, check=True)

    run("git", "-C", ROOT, "archive", "--prefix=source/", "--output", archive, RELEASE)
    run("tar", "-xf", archive, "-C", folder)
    for path in source.glob("shards/shardline_shards/**/*.py"):
        path.write_text(ROUNDED_BY_TORCH.sub(r".double()\g<0>.float()", path.read_text()))
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, source)
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", venv / "bin/python", "install", "--no-deps", *folder.glob("*.whl"))
    # Python reads no .pth file in a folder added this way, so this checkout stays out of sight.
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(venv)}))
    (packages / "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))
    return venv / "bin/shardline"


def answers(shardline, flags):
    flags = ("--model-id", SMOL, "--device", "cpu", "--max-total-tokens", 1024, *flags.split())
    with Server(*flags, command=(shardline, "serve")) as server:
        assert server.client.get("/info").json()["backend"] == "cpu"
        replies = {}
        for name, (path, body) in REQUESTS.items():
            reply = server.client.post(path, json=body).raise_for_status().json()
            replies |= leaves(reply.get("choices") or reply["details"], name)
        return replies


def as_rounded(value):
    return pytest.approx(value, abs=SOFTMAX_ROUNDING) if isinstance(value, float) else value


def leaves(value, path):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in items for at, leaf in leaves(item, f"{path}/{key}").items()}


@pytest.mark.parametrize("flags", ["--num-shard 1", "--num-shard 2", "--quantize bitsandbytes-nf4"])
def test_tokens_and_logprobs_equal_the_release(released, flags):
    # The release's results changed with the number of shards. Now all give those of one.
    then = answers(released, flags.replace("--num-shard 2", "--num-shard 1"))
    now = answers(BIN / "shardline", flags)
    assert sum(isinstance(value, float) for value in then.values()) > 2000
    changed = [
        f"{path}: {value!r}, now {now.get(path, 'missing')!r}"
        for path, value in then.items()
        if now.get(path) != as_rounded(value)
    ]
    assert not changed, "\n".join([f"{len(changed)} of {len(then)} values differ:", *changed[:20]])
