import json

import pytest

from shardline_bench.traffic.prompts import Prompt, read_prompts
from shardline_bench.traffic.sample import LoadError

TEXTS = ["Où est la gare ?", "猫 🦊 \u2028 is one line", '"Quoted", he said']
FORMS = {
    "text": ("prompts.txt", TEXTS),
    "lines": ("prompts.jsonl", [json.dumps({"prompt": t}, ensure_ascii=False) for t in TEXTS]),
    "unnamed": ("prompts", [json.dumps({"Text": t}) for t in TEXTS]),
    "array": ("prompts.json", json.dumps([{"prompt": t} for t in TEXTS], indent=1).split("\n")),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    name, lines = FORMS[form]
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"):
        for mark in ("\ufeff", "") if "32" not in encoding else ("\ufeff",):
            for gap in ("\n", "\r\n", "\r", "\r\n \t\r\n\r\n"):
                for edge in ("", gap):
                    text = mark + edge + gap.join(lines) + edge
                    (tmp_path / name).write_bytes(text.encode(encoding))
                    assert read_prompts(tmp_path / name) == list(map(Prompt, TEXTS))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["“Quoted” at first", "一 is the number one"])
def test_unmarked_utf_16_may_begin_with_any_character(tmp_path, encoding, text):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / "a.txt") == [Prompt(text)]


def test_the_kinds_of_record(tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    records = ["plain", {"prompt": [5, 6], "max_tokens": 3}, {"body": {"messages": chat}}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert read_prompts(tmp_path / "a.jsonl") == [Prompt("plain"), Prompt([5, 6], 3), Prompt(chat)]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b'"a"\r\n"caf\xe9"', "line 2 is not utf-8.*--encoding"),
        (b'"a"\n\n{"prompt": "b"\n', "line 4 is not JSON"),
        (b'"a"\n{"title": "b"}', "line 2 needs"),
        (b'\n[\n"a",\n{"title": "b"}\n]', "record 2 of the array at line 2 needs"),
        (b'{"prompt": "a", "max_tokens": 1.5}', "line 1 asks for 1.5 tokens"),
        (b"\xef\xbb\xbf\r\n", "holds no prompts"),
        (b'"one"\n"and two"\0\n"3"', "line 2 holds a NUL"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, complaint):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(LoadError, match=complaint):
        read_prompts(tmp_path / "a.jsonl")


def test_a_table_is_not_taken_for_prompts(tmp_path):
    (tmp_path / "a.CSV").write_text("id,prompt\n1,Hello\n")
    with pytest.raises(LoadError, match="is a table"):
        read_prompts(tmp_path / "a.CSV")


def test_a_named_encoding_is_used(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9")
    assert read_prompts(tmp_path / "a.txt", "cp1252") == [Prompt("café")]
