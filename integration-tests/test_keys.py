"""Named keys and reloads, on the real launcher and router."""

import json
import signal
from hashlib import sha256

import pytest
from servers import SIMULATED, Server, completion, text_of, wait_until

CONFIG = """
api-key-file = "keys/plain"
max-concurrent-requests = 16
[models.small]
model-id = "{tiny}"
[models.other]
model-id = "{tiny}"
[keys.search]
secret = "search-secret"
[keys.hashed]
secret-sha256 = "{digest}"
models = ["small"]
private-cache = true
[keys.metered]
secret-file = "keys/metered"
tokens-per-minute = 100
"""


def mount(folder, version, **files):
    """As Kubernetes does: a new folder, and one link that is swapped."""
    (new := folder / version).mkdir()
    for name, text in files.items():
        (new / name).write_text(text)
    (folder / "link").symlink_to(new)
    (folder / "link").rename(folder / "keys")


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    mount(folder, "1", plain="plain-secret\nspare-secret\n", metered="metered-secret\n")
    config = folder / "shardline.toml"
    config.write_text(CONFIG.format(tiny=tiny, digest=sha256(b"hashed-secret").hexdigest()))
    with Server("--config", config, command=SIMULATED) as server:
        server.config, server.original = config, config.read_text()
        server.client.headers["x-api-key"] = "plain-secret"
        yield server
    assert "-secret" not in server.log


def ask(server, key, prompt=(5,), tokens=2, **fields):
    body = completion(prompt, tokens, **{"model": "small"} | fields)
    return server.client.post("/v1/completions", json=body, headers={"x-api-key": f"{key}-secret"})


def get(server, key, path):
    return server.client.get(path, headers={"x-api-key": f"{key}-secret"})


def reload(server, text):
    """Return what it logs."""
    start = len(server.log)
    server.config.write_text(text)
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "Reloaded the" in server.log[start:] or "was reloaded" in server.log[start:])
    return server.log[start:]


def test_a_flood_of_one_key_gives_another_no_429(server, clients):
    flooding, refusals = [True], []

    def flood():
        while flooding:
            refusals.append(ask(server, "search", tokens=5, n=8, priority=-100).status_code == 429)

    running = [clients.submit(flood) for _ in range(20)]
    wait_until(lambda: any(refusals))
    statuses = [ask(server, "hashed").status_code for _ in range(20)]
    flooding.clear()
    for each in running:
        each.result()
    assert statuses == [200] * 20


def test_usage_goes_by_name_and_a_named_key_sees_only_its_own(server):
    series = 'shardline_key_tokens_total{key="search",kind="generated"}'
    before = server.metrics()[series]
    id = ask(server, "search", tokens=7).headers["x-request-id"]
    assert server.metrics()[series] == before + 7
    server.wait_for_log(f'{id}.* key="search"')
    found = {
        key: get(server, key, f"/debug/requests/{id}").status_code
        for key in ("search", "hashed", "plain")
    }
    assert found == {"search": 200, "hashed": 404, "plain": 200}
    assert {each["key"] for each in get(server, "search", "/debug/requests").json()} == {"search"}
    status = get(server, "hashed", "/debug/status").json()
    assert [each["name"] for each in status["keys"]] == ["hashed"]
    assert [each["model"] for each in status["models"]] == ["small"]
    assert "-secret" not in json.dumps(get(server, "plain", "/debug/status").json())


def test_a_key_reaches_only_its_models(server):
    assert [each["id"] for each in get(server, "hashed", "/v1/models").json()["data"]] == ["small"]
    assert ask(server, "search", model="other").status_code == 200
    refusal = ask(server, "hashed", model="other")
    assert (refusal.status_code, "may use only small" in refusal.text) == (403, True)
    assert get(server, "hashed", "/v2/models/other").status_code == 403


def test_a_private_cache_is_shared_with_no_other_key(server):
    def cached(key):
        return int(ask(server, key, prompt=[7] * 40).headers["x-cached-tokens"])

    assert [cached(key) for key in ("search", "plain", "hashed", "hashed")] == [0, 32, 0, 32]


def test_tokens_a_minute(server):
    assert ask(server, "metered", prompt=[5] * 90, tokens=10, n=2).status_code == 200
    refusal = ask(server, "metered", prompt=[5] * 90)
    assert (refusal.status_code, "tokens-per-minute" in refusal.text) == (429, True)
    assert 1 < int(refusal.headers["retry-after"]) <= 60


def test_key_files_are_watched(server):
    folder = server.config.parent
    assert ask(server, "spare").status_code == 200
    mount(folder, "2", plain="", metered="metered-secret")
    wait_until(lambda: ask(server, "spare").status_code == 401)
    mount(folder, "3", plain="plain-secret", metered="metered-secret\r\nrotated-secret\r\n")
    wait_until(lambda: ask(server, "plain").status_code == 200)
    assert ask(server, "spare").status_code == 401
    assert [each["name"] for each in get(server, "rotated", "/debug/status").json()["keys"]] == [
        "metered"
    ]


def test_sighup_takes_in_keys_and_limits_and_drops_nothing(server):
    def limit():
        return server.client.get("/info").json()["max_concurrent_requests"]

    expected = server.stream_text([5], 30, seed=1)
    lower = server.original.replace("requests = 16", "requests = 4\nmax-stop-sequences = 0")
    with server.paused("shard-small-0"), server.open_stream([5], 30, seed=1) as events:
        assert "restart" not in reload(server, lower.replace("search-secret", "new-secret"))
        server.resume("shard-small-0")
        assert text_of(events) == expected
    assert [ask(server, key).status_code for key in ("search", "new")] == [401, 200]
    assert (limit(), ask(server, "new", stop="x").status_code) == (4, 400)

    assert "not valid TOML" in reload(server, server.original + "[keys")
    assert "weight: it must be" in reload(server, server.original + "weight = 0")
    for path in ("~nobody-here/key", "a\\u0000"):
        key = f'\n[keys.typo]\nsecret-file = "{path}"'
        assert "Nothing was reloaded" in reload(server, server.original + key)
    assert (limit(), ask(server, "new").status_code) == (4, 200)

    said = reload(server, "port = 1\ndtype = 'float32'\n" + server.original.replace("= 16", "= 99"))
    assert "Only a restart can change --dtype of small" in said
    assert "--max-concurrent-requests (to a batch over 16) of other" in said
    assert (limit(), ask(server, "search").status_code) == (4, 200)
    reload(server, server.original)
    assert limit() == 16


def test_a_rollout_over_two_servers_loses_no_request(tiny, clients):
    """The clients go where /health sends them, and try the other server after a 503."""
    pool, texts, running = [], [], [True]

    def client():
        while running:
            for server in reversed(pool):
                if (reply := server.post_completion([5], 20, seed=1)).status_code != 503:
                    texts.append(reply.json()["choices"][0]["text"])
                    break
            else:
                texts.append(None)

    with Server("--model-id", tiny, command=SIMULATED) as old:
        pool.append(old)
        expected, loops = (
            old.stream_text([5], 200, seed=1),
            [clients.submit(client) for _ in range(8)],
        )
        with Server("--model-id", tiny, command=SIMULATED, wait=False) as new:
            wait_until(lambda: new.client.get("/health").status_code == 200)
            with old.open_stream([5], 200, seed=1) as events:
                pool.append(new)
                old.process.send_signal(signal.SIGTERM)
                assert text_of(events) == expected
            assert old.process.wait(60) == 0
            served = len(texts)
            wait_until(lambda: len(texts) > served + 8)
            running.clear()
            for each in loops:
                each.result()
    assert set(texts) == {expected[: len(texts[0])]}
