"""What the clients of vLLM, SGLang and llama.cpp send. Their meanings are from those servers."""

import json
import re

import pytest

from shardline_router.api.openai.schema import ChatBody
from tests.router.fake_engine import LIMITS, allowed_ids

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
INPUTS = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
A_FLAG, COLOUR = r'{"ok": ?(true|false)}', "red|blue"
GBNF = '# colours\nroot ::= colour\ncolour ::= "red" | "blue"'


def sent(server, path=COMPLETIONS, **body):
    server.ok(path, **INPUTS | body)
    return server.request


def ids(server, text):
    return tuple(server.engine.codec.encode(text, False).ids)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["red", "blue"]}, COLOUR),
        ({"guided_choice": ["a.", 'a."é\n', "\x7f"]}, 'a\\.|a\\."é\n|\x7f'),
        ({"guided_regex": COLOUR}, COLOUR),
        ({"guided_json": FLAG}, A_FLAG),
        ({"guided_grammar": GBNF}, COLOUR),
        ({"guided_grammar": 'start: "red" | "blue"'}, COLOUR),
        ({"structured_outputs": {"choice": ["red", "blue"], "json": None}}, COLOUR),
        ({"structured_outputs": {"json": json.dumps(FLAG)}}, A_FLAG),
        ({"structured_outputs": {"regex": COLOUR}}, COLOUR),
        ({"structured_outputs": {"grammar": GBNF}}, COLOUR),
        ({"regex": COLOUR}, COLOUR),
        ({"ebnf": GBNF}, COLOUR),
        ({"json_schema": json.dumps(FLAG)}, A_FLAG),
        ({"grammar": GBNF, "response_format": {"type": "text"}}, COLOUR),
        ({"grammar": r'root ::= [\u00e0-\u00e2] "\u0022\u00e9"'}, '[à-â]"é'),
        ({"grammar": 'root ::= word "a"\nword ::= [ab]{1,2}'}, "[ab]{1,2}a"),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": {"type": "regex", "value": COLOUR}}, COLOUR),
        ({"response_format": {"type": "json_object", "schema": FLAG}}, A_FLAG),
        ({"response_format": {"type": "json_object"}, "guided_json": FLAG}, A_FLAG),
        ({"json_schema": FLAG, "guided_json": FLAG, "grammar": ""}, A_FLAG),
    ],
)
def test_each_spelling_of_a_constraint_is_enforced(server, fields, pattern):
    server.engine.script = None
    body = INPUTS | fields | {"seed": 0, "n": 4, "max_tokens": 60}
    texts = [choice["text"] for choice in server.ok(COMPLETIONS, **body)["choices"]]
    texts += [choice["message"]["content"] for choice in server.ok(CHAT, **body)["choices"]]
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_a_grammar_allows_what_a_greedy_lexer_would_swallow(server):
    server.engine.script = "aba"
    reply = server.ok(COMPLETIONS, prompt="a", grammar='root ::= word "a"\nword ::= [a-z]+')
    assert reply["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"use_beam_search": True}, "use_beam_search"),
        ({"mirostat": 2}, "mirostat"),
        ({"dry_multiplier": 0.8}, "dry_multiplier"),
        ({"xtc_probability": 0.5}, "xtc_probability"),
        ({"samplers": ["temperature"]}, "samplers"),
        ({"stop_regex": "a+"}, "stop_regex"),
        ({"prompt_logprobs": 0, "stream": True}, "prompt_logprobs"),
        ({"prompt_logprobs": 6}, "prompt_logprobs"),
        ({"n_predict": "many"}, "n_predict"),
        ({"repeat_penalty": -1}, "repeat_penalty"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"allowed_token_ids": [10**9]}, "allowed_token_ids"),
        ({"logit_bias": [[-1, 1]]}, "logit_bias"),
        ({"logit_bias": [[1, True]]}, "logit_bias[0][1]"),
        ({"guided_regex": "(?=a)"}, "guided_regex"),
        ({"guided_json": {"uniqueItems": True}}, "guided_json"),
        ({"grammar": "root ::= absent"}, "grammar"),
        ({"grammar": "root ::= " + "(" * 5000}, "grammar"),
        ({"grammar": r'root ::= "\ud800"'}, "grammar"),
        ({"ebnf": 'start: "a"\n} | %lark {\nstart: "b"'}, "ebnf"),
        ({"guided_regex": "a", "regex": "b"}, "regex"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "response_format"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, path, fields, param):
    response = server.post(path, **INPUTS | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("name", ["echo", "add_special_tokens", "best_of"])
def test_a_field_of_completions_is_not_dropped_from_a_chat(server, name):
    value = 2 if name == "best_of" else True
    assert server.post(CHAT, **INPUTS, **{name: value}).json()["error"]["param"] == name
    assert server.post(COMPLETIONS, **INPUTS, **{name: value}).is_success


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_neutral_values_and_harmless_keys_change_nothing(server, path):
    neutral = {
        "use_beam_search": False, "length_penalty": 1.0, "best_of": 1, "top_k": -1, "echo": False,
        "bad_words": [], "allowed_token_ids": None, "guided_json": None, "grammar": "", "lora": [],
        "mirostat": 0, "mirostat_tau": 5.0, "dry_multiplier": 0.0, "dry_base": 1.75, "min_keep": 0,
        "xtc_probability": 0.0, "xtc_threshold": 0.1, "top_n_sigma": -1.0, "samplers": "edkypmxt",
        "repeat_penalty": 1.0, "logit_bias": [], "n_probs": 0, "cache_prompt": True, "rid": "a",
        "no_stop_trim": False, "structured_outputs": {}, "t_max_predict_ms": -1, "n_keep": 0,
    }  # fmt: skip
    assert sent(server, path, seed=1, **neutral) == sent(server, path, seed=1)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 7}, {"max_tokens": 7}),
        ({"n_predict": 7, "max_tokens": 9}, {"max_tokens": 7}),
        ({"n_predict": -1, "max_tokens": 9}, {"max_tokens": 9}),
        ({"n_predict": 7, "max_tokens": None}, {"max_tokens": 7}),
        ({"min_new_tokens": 2}, {"min_tokens": 2}),
        ({"no_stop_trim": True}, {"include_stop_str_in_output": True}),
        ({"repeat_penalty": 1.2}, {"repetition_penalty": 1.2, "repeat_last_n": 64}),
        ({"repeat_penalty": 1.2, "repeat_last_n": -1}, {"repetition_penalty": 1.2}),
        ({"repeat_penalty": 1.2, "repeat_last_n": 0}, {}),
        ({"logit_bias": [[7, 1.5], [7, 1], [8, 0]]}, {"logit_bias": {"7": 2.5, "8": 0}}),
    ],
)
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_other_names_make_the_same_request(server, path, theirs, ours):
    assert sent(server, path, seed=1, **theirs) == sent(server, path, seed=1, **ours)


@pytest.mark.parametrize(
    ("path", "name"),
    [(COMPLETIONS, "max_tokens"), (COMPLETIONS, "n_predict"), (CHAT, "max_completion_tokens")],
)
def test_a_length_of_minus_one_fills_the_context(server, path, name):
    (candidate,) = sent(server, path, **{name: -1}).candidates
    assert len(candidate.prompt_ids) + candidate.max_new_tokens == LIMITS.max_total_tokens


def test_tokens_are_allowed_banned_and_biased(server):
    biases = [[5, False], [6, 0], ["Z", 2]]
    fields = {"allowed_token_ids": [17, 3, 3], "bad_words": ["cat"], "logit_bias": biases}
    sampling = sent(server, **fields, repeat_last_n=9).sampling
    assert allowed_ids(sampling.allowed_mask) == [3, 17]
    assert set(sampling.banned_sequences) == {(5,), ids(server, "cat"), ids(server, " cat")}
    assert sampling.logit_bias == {6: 0, ids(server, "Z")[0]: 2}
    assert sampling.penalty_window == 9


def test_a_prompt_is_truncated(server):
    def kept(path=COMPLETIONS, **body):
        return sent(server, path, **body).candidates[0].prompt_ids

    long = [n % 200 for n in range(2000)]
    assert kept(prompt=long, truncate_prompt_tokens=3) == tuple(long[-3:])
    assert kept(prompt=long, truncate_prompt_tokens=3, truncation_side="right") == (0, 1, 2)
    assert kept(prompt=long, truncate_prompt_tokens=-1) == tuple(long[-1000:])
    assert kept(prompt=long, truncate_prompt_tokens=-1, max_tokens=1100) == tuple(long[-100:])
    assert kept(CHAT, truncate_prompt_tokens=4) == kept(CHAT)[-4:]
    reply = server.ok(COMPLETIONS, prompt="XYZ", truncate_prompt_tokens=2, echo=True)
    assert reply["choices"][0]["text"] == "YZHello there"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"reasoning": {}, "thinking": {"type": "adaptive"}, "reasoning_format": "auto"}, {}),
        ({"reasoning": {"effort": "low", "summary": "auto"}}, {"reasoning_effort": "low"}),
        ({"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}),
        ({"reasoning": True}, {"reasoning_effort": "medium"}),
        ({"reasoning": {"max_tokens": 9}}, {"thinking_budget": 9}),
        ({"reasoning": {"exclude": True}}, {"include_reasoning": False}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"thinking": False}, {"reasoning_effort": "none"}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}, "reasoning_effort": "high"},
            {"reasoning_effort": "high", "thinking_budget": 9},
        ),
        ({"reasoning_format": "none"}, {"separate_reasoning": False}),
        ({"reasoning_format": "parsed"}, {"separate_reasoning": True}),
        ({"reasoning_format": "hidden"}, {"include_reasoning": False}),
    ],
)
def test_other_ways_to_ask_for_reasoning_mean_what_ours_do(theirs, ours):
    def read(fields):
        body = ChatBody.model_validate({"messages": [{"role": "user", "content": "Hi"}], **fields})
        return body.to_conversation(), body.include_reasoning

    assert read(theirs) == read(ours)


def test_thinking_budget_tokens_is_the_thinking_budget():
    body = {"messages": [{"role": "user", "content": "Hi"}], "thinking_budget_tokens": 5}
    assert ChatBody.model_validate(body).conversation([]).thinking_budget == 5
