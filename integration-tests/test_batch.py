"""`shardline batch`."""

import codecs
import json
import subprocess

import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from servers import BIN, Server, completion, runs, wait_until

from shardline._batch.cli import main

KEY = "batch-key"


@pytest.fixture(scope="module")
def server(tiny):
    limits = ("--max-batch-size", 4, "--max-queued-requests", 2, "--api-key", KEY)
    with Server("--model-id", tiny, *limits) as server:
        server.client.headers["authorization"] = f"Bearer {KEY}"
        yield server


def line(custom_id, body, url="/v1/completions"):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def results_in(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def run(server, folder, data, *flags, name="in.jsonl"):
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(data if isinstance(data, bytes) else "\n".join(data).encode())
    files = [str(folder / name), str(folder / "out.jsonl")]
    assert main([*files, "--url", f"{server.url}/v1", "--api-key", KEY, *flags]) == 0
    return results_in(folder / "out.jsonl")


def text_of(result):
    return result["response"]["body"]["choices"][0]["text"]


def test_results_are_the_servers_in_order_and_it_never_meets_a_429(server, tmp_path):
    bodies = [completion(f"word {n}", 1 + n * 7 % 20, n=1 + n % 3) for n in range(60)]
    results = run(server, tmp_path, [line(f"id-{n}", body) for n, body in enumerate(bodies)])
    assert [result["custom_id"] for result in results] == [f"id-{n}" for n in range(60)]
    assert "overloaded" not in server.log
    for body, result in zip(bodies, results, strict=True):
        assert result["error"] is None and result["response"]["request_id"] in server.log
        direct = server.client.post("/v1/completions", json=body).json()
        assert Completion(**result["response"]["body"]).choices == Completion(**direct).choices


def test_a_bad_line_gets_its_own_error(server, tmp_path):
    good = line("good", completion("Hi", 2)).encode()
    cases = {
        good[:-5]: "not JSON",
        b"Plain words": ".txt",
        b'"caf\xe9"': "not UTF-8",
        b"[1]": "object or string",
        b'{"text": "Hi"}': "`messages`, or `prompt`",
        b'{"custom_id": 1e999, "prompt": "Hi"}': "not JSON",
        b"[" * 100_000: "not JSON",
        line("a", {}, "/pause").encode(): "`url` must be",
        line("b", "Hi").encode(): "`body` must be",
        line("c", completion("Hi", 2, stream=True)).encode(): "`stream`",
        line("d", completion("Hi", 2, temperature=-1)).encode(): "`temperature`",
        line("e", completion("Hi", 2, n=50)).encode(): "--max-",
    }
    *bad, last = run(server, tmp_path, b"\n".join([b"", *cases, good]))
    for number, (result, cause) in enumerate(zip(bad, cases.values(), strict=True), 2):
        assert cause in result["error"]["message"] and result["error"]["line"] == number
    assert [result["custom_id"] for result in bad[-5:]] == list("abcde")
    assert bad[-1]["response"]["status_code"] == 400
    assert (last["custom_id"], last["error"]) == ("good", None)


def test_a_file_as_people_save_it_gives_the_same_results(server, tmp_path):
    options = ("--options", '{"max_tokens": 3, "temperature": 0, "echo": true}')
    prompts = ["café 进入", "two\u2028parts", "last"]
    text = "".join(json.dumps(prompt, ensure_ascii=False) + "\n" for prompt in prompts)

    def outcome(label, data, **name):
        results = run(server, tmp_path / label, data, *options, **name)
        return [(result["custom_id"], text_of(result)) for result in results]

    clean = outcome("clean", text.encode())
    assert all(text.startswith(prompt) for (_, text), prompt in zip(clean, prompts, strict=True))
    variants = {
        "windows": codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        "blank": f"\n{text}".replace("\n", "\n \t\n").encode(),
        "joined": text.replace("\n", "\n\ufeff").encode(),
        "powershell": text.replace("\n", "\r\n").encode("utf-16"),
        "unended": text.rstrip().encode(),
    }
    for label, data in variants.items():
        assert outcome(label, data) == clean, label
    assert outcome("text", "\r\n".join(prompts).encode(), name="in.txt") == clean


def test_plain_prompts_as_chats(smol, tmp_path):
    options = ("--chat", "--options", '{"temperature": 0, "max_tokens": 12}')
    [result] = run(smol, tmp_path, ['"What is the capital of France?"'], *options)
    assert "Paris" in ChatCompletion(**result["response"]["body"]).choices[0].message.content


def test_it_resumes_from_any_byte_and_leaves_other_files_alone(server, tmp_path, caplog):
    lines = [line(n, completion(f"word {n}", 2)) for n in range(3)]
    expected = [(result["id"], text_of(result)) for result in run(server, tmp_path, lines)]
    out = tmp_path / "out.jsonl"
    whole = out.read_bytes()
    first = whole.index(b"\n")
    for end in (0, 5, 60, first, first + 1, first + 9, len(whole) - 1, len(whole)):
        out.write_bytes(whole[:end])
        assert [(each["id"], text_of(each)) for each in run(server, tmp_path, lines)] == expected
        assert out.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, end) + 1])

    files = [str(tmp_path / "in.jsonl"), str(out), "--url", server.url, "--api-key", KEY]
    for content, flags in [(b"My notes", ()), (whole, ("--chat",)), (whole + whole, ())]:
        out.write_bytes(content)
        assert main([*files, *flags]) == 1
        assert out.read_bytes() == content and "is not a result of these" in caplog.messages[-1]
    out.unlink()
    assert main([*files, "--api-key", "wrong"]) == 1
    assert out.read_bytes() == b"" and "key" in caplog.messages[-1]


def test_after_a_sigkill_its_own_engine_is_gone_and_no_line_is_lost(server, tiny, tmp_path):
    lines = [line(n, completion(f"word {n}", 40)) for n in range(100)]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    out = tmp_path / "out.jsonl"
    flags = ("--model-id", tiny, "--max-concurrent-requests", "2")
    with subprocess.Popen([BIN / "shardline", "batch", source, out, *flags]) as batch:
        wait_until(lambda: batch.poll() or (out.exists() and out.read_bytes().count(b"\n") >= 3))
        engine = psutil.Process(batch.pid).children(recursive=True)
        batch.kill()
    assert len(engine) == 3 and 3 <= out.read_bytes().count(b"\n") < 100
    wait_until(lambda: not any(runs(process.pid) for process in engine))
    results = run(server, tmp_path, lines)
    assert [result["custom_id"] for result in results] == list(range(100))
    assert text_of(results[0]) == server.post_completion("word 0", 40).json()["choices"][0]["text"]
