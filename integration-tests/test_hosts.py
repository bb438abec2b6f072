"""Two ranks under torchrun on two hosts, which are network namespaces of this machine."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest
from servers import BIN, Server, completion, text_of
from transformers import AutoTokenizer

from tests.checkpoints import oracle, oracle_logits

ADDRESSES = ("10.213.0.1", "10.213.0.2")
SHARDS = ",".join(f"{address}:3100" for address in ADDRESSES)
SECRET = "correct horse"
PROMPT, NEW_TOKENS = [5, 6, 7, 8], 150

# The router has to run beside the shards, so the test reaches it from there too.
CURL = ("curl", "--silent", "--no-buffer", "--noproxy", "*")


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


@pytest.fixture(scope="module")
def hosts():
    """For each host, the words that run a command on it. They reach only each other."""
    if os.geteuid() or not all(map(shutil.which, ("ip", "curl", "openssl"))):
        pytest.skip("network namespaces need root, iproute2, curl and openssl")
    names = [f"shardline-{os.getpid()}-{index}" for index in range(2)]
    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


@contextmanager
def torchrun(hosts, log, *shard_flags):
    agents = [
        subprocess.Popen(
            [
                *(*host, BIN / "torchrun", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=9"),
                *("--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400"),
                *(f"--rdzv-conf=is_host={int(index == 0)}", f"--local-addr={ADDRESSES[index]}"),
                *("--no-python", BIN / "shardline", "shard", *map(str, shard_flags)),
            ],
            stdout=log,
            stderr=log,
        )
        for index, host in enumerate(hosts)
    ]
    try:
        yield [psutil.Process(agent.pid) for agent in agents]
    finally:
        for agent in agents:
            with suppress(psutil.NoSuchProcess):
                for process in (psutil.Process(agent.pid), *psutil.Process(agent.pid).children()):
                    process.kill()
            agent.wait()


def greedy_by_transformers(folder):
    model, ids, logprobs = oracle(folder), list(PROMPT), []
    for _ in range(NEW_TOKENS):
        logprob, best = oracle_logits(model, ids)[-1].log_softmax(-1).max(-1)
        ids.append(best.item())
        logprobs.append(logprob.item())
    return ids[len(PROMPT) :], logprobs


def test_a_stream_survives_a_restart_and_strangers_are_refused(hosts, tiny, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    names = ",".join(f"IP:{address}" for address in ADDRESSES)
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=shards -addext subjectAltName={names}"
    files = ("-keyout", key, "-out", certificate)
    subprocess.run(["openssl", *request.split(), *files], check=True, capture_output=True)
    served = shutil.copytree(tiny, tmp_path / "model")
    model = ("--model-id", served, "--dtype", "float32")
    listening = ("--shard-host", "0.0.0.0", "--shard-tls-key", key, "--shard-tls-cert", certificate)
    router = [*hosts[0], BIN / "shardline", "router", *model, "--shard-tls-ca", certificate]
    welcome = ["--shard-addresses", SHARDS, "--shard-secret", SECRET]

    with (
        (tmp_path / "log").open("w") as log,
        torchrun(hosts, log, *model, *listening, "--shard-secret", SECRET) as agents,
    ):
        for flags, cause in (
            (["--shard-addresses", SHARDS], "--shard-secret is missing or wrong"),
            (["--shard-addresses", SHARDS.split(",")[0], "--shard-secret", SECRET], "has 2 ranks"),
            ([*welcome, "--int8-activations", "false"], "the same model flags"),
        ):
            with Server(*flags, command=router, wait=False) as refused:
                assert refused.process.wait(200) == 1
            assert cause in refused.log.splitlines()[-1]

        with Server(*welcome, command=router) as server:
            assert "collectives gloo" in server.log
            body = json.dumps(
                completion(PROMPT, NEW_TOKENS, stream=True, logprobs=0, skip_special_tokens=False)
            )
            curl = [*hosts[0], *CURL, f"{server.url}/v1/completions", "--data", body]
            with subprocess.Popen(curl, stdout=subprocess.PIPE, text=True) as client:
                first = client.stdout.readline()
                shutil.rmtree(served)  # the new ranks must not need it
                agents[1].children()[0].send_signal(signal.SIGKILL)
                lines = [first, *client.stdout]
            assert "Restarting, to replay 1 sequences" in server.log

    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    ids, logprobs = greedy_by_transformers(tiny)
    assert text_of(events) == AutoTokenizer.from_pretrained(tiny).decode(ids)
    reported = [event["choices"][0]["logprobs"]["token_logprobs"][0] for event in events]
    assert reported == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize(("host", "world_size"), [("0.0.0.0", "1"), ("127.0.0.1", "2")])
def test_a_shard_does_not_leave_loopback_without_the_secret(tiny, host, world_size):
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "WORLD_SIZE": world_size}
    command = [BIN / "shardline", "shard", "--model-id", tiny, "--shard-host", host]
    ended = subprocess.run(command, env=os.environ | ranks, capture_output=True, timeout=60)
    assert ended.returncode == 1 and b"needs --shard-secret" in ended.stderr
