"""The launcher's downloads, with the real Hub client and a stand-in for the Hub."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api

from shardline_checkpoint import hub as downloads
from shardline_checkpoint.errors import SetupError
from shardline_checkpoint.hub import download_weights, locate

MAIN, OLD, NEW = "a" * 40, "b" * 40, "c" * 40
REVISIONS = {"main": MAIN, "v1": OLD, MAIN: MAIN, OLD: OLD, NEW: NEW}
SMALL = {"config.json": b"{}", "generation_config.json": b"{}", "chat_template.jinja": b"t"}
INDEX = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}).encode()
UNWANTED = {"consolidated.safetensors": b"x", "onnx/config.json": b"{}", "model.gguf": b"x"}
FILES = {
    MAIN: SMALL
    | UNWANTED
    | {"model.safetensors.index.json": INDEX, "pytorch_model.bin": b"pickle"}
    | {"one.safetensors": b"1", "two.safetensors": b"2"},
    OLD: SMALL | UNWANTED | {"pytorch_model.bin": b"pickle"},
    NEW: SMALL | {"generation_config.json": b"{ }", "model.safetensors": b"new"},
}


class Hub(BaseHTTPRequestHandler):
    """Serves acme/open, and acme/gated, whose files can be listed but not fetched."""

    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api/models").strip("/").split("/")
        _, name, action, revision, *file = [*path, "revision", "main"] if len(path) == 2 else path
        sha = REVISIONS.get(revision)
        if name not in ("open", "gated"):
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if sha is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = FILES[sha]
        if action == "revision":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": name, "sha": sha, "pipeline_tag": "text-generation", "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if action == "tree":
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if name == "gated":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        data = files["/".join(file)]
        return self.reply(200, data, {"X-Repo-Commit": sha, "ETag": f'"{digest(data)}"'})

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(downloads, "RETRY_SECONDS", (0.0, 0.0))
        yield server
        server.shutdown()


def test_small_files_come_first_and_then_only_the_weights_that_load(tmp_path):
    checkpoint = locate("acme/open", None, tmp_path)
    assert (checkpoint.sha, checkpoint.pipeline_tag) == (MAIN, "text-generation")
    small = {*SMALL, "model.safetensors.index.json"}
    assert names_in(checkpoint.folder) == small
    download_weights(checkpoint)
    assert names_in(checkpoint.folder) == small | {"one.safetensors", "two.safetensors"}


@pytest.mark.parametrize("as_json", [False, True])
def test_a_json_log_has_no_progress_bar(tmp_path, as_json):
    program = f"""
from pathlib import Path
from shardline_checkpoint.hub import download_weights, locate
from shardline_launcher import logs
logs.configure("launcher", logs.LogFlags(json_output={as_json}))
download_weights(locate("acme/open", None, Path({str(tmp_path)!r})))
"""
    variables = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", program]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert ("100%" in ended.stderr) != as_json


def test_a_revision_is_honoured_and_may_have_only_pickles(tmp_path):
    checkpoint = locate("acme/open", "v1", tmp_path)
    download_weights(checkpoint)
    assert checkpoint.sha == OLD
    assert names_in(checkpoint.folder) == {*SMALL, "pytorch_model.bin"}


def test_offline_mode_serves_a_whole_cache_and_explains_any_other(tmp_path, monkeypatch):
    online = locate("acme/open", None, tmp_path)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(SetupError, match=r"not wholly in the cache.*HF_HUB_OFFLINE"):
            locate("acme/open", None, tmp_path)
    download_weights(online)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached = locate("acme/open", None, tmp_path)
    download_weights(cached)
    assert (cached.folder, cached.sha) == (online.folder, MAIN)


def test_the_cache_serves_when_the_hub_is_down(tmp_path, monkeypatch):
    online = locate("acme/open", None, tmp_path)
    download_weights(online)
    monkeypatch.setattr(Hub, "do_GET", lambda handler: handler.reply(400))
    assert locate("acme/open", None, tmp_path).folder == online.folder
    with pytest.raises(SetupError, match=r"Cannot download acme/open.*Check the network"):
        locate("acme/open", "v1", tmp_path)


@pytest.mark.parametrize(
    ("model_id", "revision", "complaint"),
    [
        ("acme/gated", None, "is gated. Accept its terms.*HF_TOKEN"),
        ("acme/absent", None, "neither a folder nor a model on the Hub"),
        ("acme/open", "v9", "has no revision 'v9'"),
        ("a/b/c", None, "neither a folder nor a Hub id"),
        ("./absent", None, "is not a folder"),
    ],
)
def test_a_model_that_cannot_be_had_names_the_cause(tmp_path, model_id, revision, complaint):
    with pytest.raises(SetupError, match=complaint):
        locate(model_id, revision, tmp_path)


def fail(monkeypatch, status, where="", times=1000, headers=None):
    """Answer with `status` to the next requests whose path has `where`. Returns those paths."""
    failed, answer = [], Hub.do_GET

    def sometimes(handler):
        if where not in handler.path or len(failed) >= times:
            return answer(handler)
        failed.append(handler.path)
        return handler.reply(status, headers=headers)

    monkeypatch.setattr(Hub, "do_GET", sometimes)
    monkeypatch.setattr(Hub, "do_HEAD", sometimes)
    return failed


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("where", ["/api/models", "/tree/", "/config.json", "/two.safetensors"])
def test_a_busy_hub_is_asked_again(tmp_path, monkeypatch, status, where):
    monkeypatch.setattr(downloads.time, "sleep", lambda seconds: None)
    failed = fail(monkeypatch, status, where, times=2)
    checkpoint = locate("acme/open", None, tmp_path)
    download_weights(checkpoint)
    assert len(failed) == 2
    assert (checkpoint.folder / "two.safetensors").read_bytes() == b"2"


def test_retries_wait_as_long_as_they_are_told_and_come_to_an_end(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads.time, "sleep", (pauses := []).append)
    fail(monkeypatch, 429, headers={"Retry-After": 7})
    with pytest.raises(SetupError, match=r"Cannot download acme/open.*429"):
        locate("acme/open", None, tmp_path)
    assert pauses == [7, 7]


@pytest.mark.parametrize("filled_by", ["shardline", "another program"])
def test_an_older_copy_serves_after_a_newer_one_failed(tmp_path, monkeypatch, caplog, filled_by):
    if filled_by == "shardline":
        download_weights(locate("acme/open", None, tmp_path))
        download_weights(locate("acme/open", "v1", tmp_path))  # later, but of another revision
    else:
        huggingface_hub.snapshot_download("acme/open", cache_dir=tmp_path)
    monkeypatch.setitem(REVISIONS, "main", NEW)
    fail(monkeypatch, 400, "/model.safetensors")
    with pytest.raises(SetupError, match=f"--revision {MAIN} serves it"):
        download_weights(locate("acme/open", None, tmp_path))
    fail(monkeypatch, 503)
    assert locate("acme/open", None, tmp_path).sha == MAIN
    assert f"Serving commit {MAIN} of acme/open from the cache" in caplog.text
    assert locate("acme/open", MAIN, tmp_path).sha == MAIN
    with pytest.raises(SetupError, match="Cannot download"):
        locate("acme/open", NEW, tmp_path)


def test_an_older_copy_serves_when_the_small_files_of_a_newer_one_fail(tmp_path, monkeypatch):
    download_weights(locate("acme/open", None, tmp_path))
    monkeypatch.setitem(REVISIONS, "main", NEW)
    fail(monkeypatch, 400, "/generation_config.json")
    assert locate("acme/open", None, tmp_path).sha == MAIN


def test_a_copy_that_lacks_a_small_file_is_not_complete(tmp_path, monkeypatch):
    huggingface_hub.snapshot_download("acme/open", cache_dir=tmp_path, ignore_patterns="*.jinja")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=r"not wholly in the cache.*lacks chat_template\.jinja"):
        locate("acme/open", None, tmp_path)


@pytest.mark.parametrize("vocabulary", ["tokenizer.json", "tekken.json"])
def test_a_copy_needs_only_the_files_that_are_read(tmp_path, monkeypatch, vocabulary):
    unread = {"preprocessor_config.json", "tekken.json", "tokenizer.model"} - {vocabulary}
    monkeypatch.setitem(FILES, MAIN, FILES[NEW] | dict.fromkeys([vocabulary, *unread], b"{}"))
    huggingface_hub.snapshot_download("acme/open", cache_dir=tmp_path, ignore_patterns=[*unread])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (locate("acme/open", None, tmp_path).folder / vocabulary).unlink()
    with pytest.raises(SetupError, match=f"lacks {vocabulary}.$"):
        locate("acme/open", None, tmp_path)


def test_a_clone_without_git_lfs_is_named(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(SetupError, match="git lfs pull"):
        locate(str(tmp_path), None, None)


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="--huggingface-hub-cache"):
        locate("acme/open", None, tmp_path / "file")


def test_a_folder_is_used_in_place_and_must_have_weights(tmp_path):
    with pytest.raises(SetupError, match="has no weights"):
        locate(str(tmp_path), None, None)
    (tmp_path / "model.safetensors").touch()
    checkpoint = locate(str(tmp_path), None, None)
    download_weights(checkpoint)
    assert (checkpoint.folder, checkpoint.sha) == (tmp_path, None)
    with pytest.raises(SetupError, match="Leave out --revision"):
        locate(str(tmp_path), "main", None)
