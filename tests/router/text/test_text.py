"""Decoding and stop matching, against the tokenizers library and a plain search."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardline_proto.sampling import Sampling
from shardline_router.chat.codec import Codec
from shardline_router.chat.conversation import Conversation
from shardline_router.errors import TemplateError
from shardline_router.request import Candidate, Request
from shardline_router.text.stops import Finder
from tests.router.tokenizers_for_tests import BOS, byte_level, sentence_piece, write_model

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
WORDS = ["The", " cat", " sat", " ", "  ", "\n", "é", "猫", "🦊", "🦉", "\ufffd", "a", ", ", "</s>"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map("".join)
HI = [{"role": "user", "content": "Hi"}]
BYTES, PIECES = byte_level(), sentence_piece()


def stream(codec, prompt_ids, ids, **options):
    """The deltas of `ids`, the last of which reaches the length limit, and whether it stopped."""
    candidate = Candidate(prompt_ids=tuple(prompt_ids), max_new_tokens=len(ids), seed=0)
    text = codec.stream(Request(candidates=(candidate,), **options), candidate)
    deltas, stopped = [], False
    for count, id in enumerate(ids, 1):
        _, delta, stopped = text.push(id, "length" if count == len(ids) else None)
        deltas.append(delta)
        if stopped:
            break
    return deltas, bool(stopped)


def cut_at_stop(text, stops, keep):
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end if keep else end - max(map(len, found))], True
    return text, False


@seeded
@given(st.lists(st.integers(0, BYTES.get_vocab_size() + 2), min_size=1), st.booleans())
def test_any_byte_level_tokens_decode_as_they_do_at_once(tiny, ids, skip):
    deltas, _ = stream(tiny[1], [BOS], ids, skip_special_tokens=skip)
    assert "".join(deltas) == BYTES.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@seeded
@given(text=texts, size=st.integers(1, 5))
def test_tokens_that_were_held_decode_as_they_do_at_once(tiny, tiny_pieces, kind, text, size):
    codec, oracle = (tiny[1], BYTES) if kind == "bytes" else (tiny_pieces[1], PIECES)
    ids = [*oracle.encode(text, add_special_tokens=False).ids, BOS]
    candidate = Candidate(prompt_ids=(BOS,), max_new_tokens=len(ids) + 1, seed=0)
    for _ in range(2):  # the second time, the vocabulary has met every token
        text = codec.stream(Request(candidates=(candidate,)), candidate)
        runs = [text.extend(ids[start : start + size]) for start in range(0, len(ids), size)]
        assert [len(texts) for texts, _ in runs] == [len(deltas) for _, deltas in runs]
        assert "".join("".join(deltas) for _, deltas in runs) == oracle.decode(ids)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@seeded
@given(text=texts, data=st.data())
def test_prompt_and_output_join_to_one_decode_wherever_they_meet(
    tiny, tiny_pieces, kind, text, data
):
    codec, oracle = (tiny[1], BYTES) if kind == "bytes" else (tiny_pieces[1], PIECES)
    ids = [BOS, *oracle.encode(text.replace("</s>", "."), add_special_tokens=False).ids]
    split = data.draw(st.integers(1, len(ids) - 1))
    deltas, _ = stream(codec, ids[:split], ids[split:])
    assert "".join([*codec.token_texts(ids[:split])[1:], *deltas]) == oracle.decode(ids)


@seeded
@given(texts)
def test_a_chat_reply_is_decoded_as_a_text_of_its_own(tiny_pieces, text):
    ids = PIECES.encode(text, add_special_tokens=False).ids
    deltas, _ = stream(tiny_pieces[1], [BOS, 262], ids, continues_prompt=False)
    assert "".join(deltas) == PIECES.decode(ids)


@seeded
@given(
    st.lists(st.text("ab ", max_size=4)),
    st.lists(st.text("ab ", min_size=1, max_size=4), min_size=1),
)
def test_finder_holds_back_only_what_may_start_a_match(pieces, targets):
    finder, passed, seen = Finder(targets), "", ""
    for piece in pieces:
        clear, match = finder.feed(piece)
        passed, seen = passed + clear, seen + piece
        if match:
            assert (passed, True) == cut_at_stop(seen, targets, keep=False)
            assert passed + match.found + match.rest == seen
            return
        assert not any(target in seen for target in targets)
        tails = [seen[start:] for start in range(len(seen) + 1)]
        assert finder.held == next(t for t in tails if any(s.startswith(t) for s in targets))
        assert passed + finder.held == seen


@settings(seeded, max_examples=120)
@given(text=texts, limit=st.integers(1, 30), data=st.data())
def test_streamed_pieces_join_to_the_unstreamed_reply(shared_server, text, limit, data):
    server, text = shared_server, text.replace("</s>", "s")
    server.engine.script = ids = BYTES.encode(text).ids
    server.engine.steps_at_once = data.draw(st.integers(1, 4))
    parts = st.slices(len(text)).map(lambda span: text[span])
    stops = data.draw(st.lists((parts | texts).filter(bool), max_size=3))
    said = BYTES.decode(ids[:limit])

    body = {"stop": stops, "max_tokens": limit, "prompt": "a", "messages": HI}
    expected, _ = cut_at_stop(said, stops, keep=False)
    chunks = [event["choices"][0] for event in server.events("/v1/completions", **body)]
    (whole,) = server.ok("/v1/completions", **body)["choices"]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"] == expected
    assert chunks[-1]["finish_reason"] == whole["finish_reason"]
    assert stops or len(chunks) == min(len(ids) + 1, limit)
    chunks = [event["choices"][0] for event in server.events("/v1/chat/completions", **body)]
    assert "".join(chunk["delta"]["content"] for chunk in chunks) == expected

    body = {"inputs": "a", "parameters": {"stop": stops, "max_new_tokens": limit}}
    events = server.events("/generate_stream", **body)
    expected, _ = cut_at_stop(said, stops, keep=True)
    assert events[-1]["generated_text"] == expected
    assert server.ok("/generate", **body)["generated_text"] == expected
    if "\ufffd" not in said:  # an end token cannot carry the half character before it
        assert shown(events) == expected


def shown(events):
    """What a client of TGI's stream prints."""
    return "".join(event["token"]["text"] for event in events if not event["token"]["special"])


def test_a_native_stream_shows_nothing_after_a_stop_inside_a_token(server):
    events = server.events("/generate_stream", inputs="a", parameters={"stop": [" th"]})
    assert shown(events) == events[-1]["generated_text"] == "Hello th"


def test_a_native_stream_does_not_show_an_end_token_that_is_ordinary_text(start_server, tmp_path):
    model = write_model(tmp_path, byte_level(), tags=["<end>"])
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": {model.vocab_size - 4}}}')
    server = start_server((model, Codec.load(model)))
    server.engine.script = "Hello<end>"
    events = server.events("/generate_stream", inputs="a")
    assert shown(events) == events[-1]["generated_text"] == "Hello"


@pytest.mark.parametrize(
    ("stops", "openai", "native", "stopped"),
    [
        (["<s>"], "Hi\n", "Hi\n", True),
        (["<s>", "\n\n"], "Hi\n", "Hi\n", True),
        (["\n<s>"], "Hi", "Hi\n", True),
        (["x<s>", ">", "<s"], "Hi\nthere", "Hi\nthere", False),
    ],
)
def test_a_stop_string_may_end_with_a_hidden_special_token(tiny, stops, openai, native, stopped):
    ids = BYTES.encode("Hi\n<s>there").ids
    for keep, expected in [(False, openai), (True, native)]:
        deltas, matched = stream(tiny[1], [BOS], ids, stop=tuple(stops), keep_stop_text=keep)
        assert ("".join(deltas), matched) == (expected, stopped)


def test_an_end_token_releases_held_text_and_adds_none(tiny):
    candidate = Candidate(prompt_ids=(BOS,), max_new_tokens=9, seed=0)
    text = tiny[1].stream(Request(candidates=(candidate,), stop=("cd",)), candidate)
    c, d = BYTES.encode("c").ids + BYTES.encode("d").ids
    assert text.push(c, None) == ("c", "", None)
    assert text.push(d, "eos_token") == ("d", "c", None)


def test_no_stop_string_matches_before_min_tokens(tiny):
    ids = [BYTES.token_to_id(letter) for letter in "x.x.x."]
    deltas, stopped = stream(tiny[1], [BOS], ids, stop=(".",), sampling=Sampling(min_new_tokens=3))
    assert ("".join(deltas), stopped) == ("x.x", True)


def test_a_tokenizer_that_was_saved_truncating_does_not_truncate(tmp_path):
    tokenizer = byte_level()
    tokenizer.enable_truncation(4)
    assert len(Codec.load(write_model(tmp_path, tokenizer)).encode("\x01" * 9, True)) == 9


def test_tokenizer_config_path_replaces_the_template(tmp_path):
    path = tmp_path / "other.json"
    path.write_text(json.dumps({"chat_template": "{{ messages[0].content }}{{ eos_token }}"}))
    codec = Codec.load(write_model(tmp_path, byte_level(), tokenizer_config_path=path))
    assert codec.chat.prompt(Conversation(HI)) == "Hi</s>"


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_templates_fail_cleanly_and_are_sandboxed(tmp_path, template, words):
    codec = Codec.load(write_model(tmp_path, byte_level(), template))
    with pytest.raises(TemplateError, match=words):
        codec.chat.prompt(Conversation(HI))


@pytest.mark.parametrize("part", [{"image_url": {"url": "data:,"}}, {"type": "text", "txt": "Hi"}])
def test_a_part_without_text_is_refused_rather_than_dropped(server, part):
    response = server.post("/v1/chat/completions", messages=[{"role": "user", "content": [part]}])
    assert response.status_code == 400
    assert response.json()["error"]["param"] == "messages[0].content[0].text"
