"""`import shardline`, as its users call it."""

import asyncio
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from servers import SMOL, runs, wait_until
from transformers import AutoTokenizer

import shardline

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
PLACES = 4


@pytest.fixture(scope="module")
def llm():
    with shardline.LLM(SMOL, max_concurrent_requests=PLACES, max_total_tokens=512) as engine:
        yield engine


def test_it_gives_the_servers_answer_with_ids_and_logprobs(llm, smol):
    result = llm.generate("1, 2, 3,", logprobs=2, prompt_logprobs=0, **GREEDY)
    [served] = smol.post_completion("1, 2, 3,", 12, logprobs=0, echo=True).json()["choices"]
    assert "1, 2, 3," + result.text == served["text"]
    assert result.prompt_logprobs + result.logprobs == served["logprobs"]["token_logprobs"]
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    assert tokenizer.decode(result.prompt_token_ids + result.token_ids) == served["text"]
    assert [len(top) for top in result.top_logprobs] == [2] * 12
    assert llm.generate(result.prompt_token_ids, **GREEDY).token_ids == result.token_ids


def test_more_prompts_than_places_come_back_in_order_with_a_progress_bar(llm, capsys):
    results = llm.generate((f"{n}, {n + 1}," for n in range(30)), n=3, max_tokens=2, seed=1)
    assert "30/30" in capsys.readouterr().err
    assert results[17] == llm.generate("17, 18,", n=3, max_tokens=2, seed=1)
    assert [output.index for output in results[17].outputs] == [0, 1, 2]
    assert llm.generate([]) == []


def test_every_form_of_chat_agrees(llm):
    whole = llm.chat(FRANCE, **GREEDY)
    assert "Paris" in whole.text and whole.finish_reason == "stop"
    assert llm.chat([FRANCE, FRANCE[0]["content"]], progress=False, **GREEDY) == [whole, whole]

    async def in_a_notebook():
        assert llm.chat(FRANCE, **GREEDY) == await llm.achat(FRANCE, **GREEDY) == whole
        return [piece async for piece in llm.achat_stream(FRANCE, **GREEDY)]

    pieces = list(llm.chat_stream(FRANCE, **GREEDY))
    assert pieces == asyncio.run(in_a_notebook())
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [value for piece in pieces for value in piece.logprobs] == whole.logprobs


def test_threads_and_loops_share_it_and_a_stream_that_is_left_frees_its_place(llm):
    for _ in range(PLACES + 1):
        first = next(llm.generate_stream("Count: 1,", max_tokens=400, ignore_eos=True, seed=1))
        assert len(first.token_ids) == 1 and first.finish_reason is None
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: asyncio.run(llm.agenerate("1,", **GREEDY)), range(3)))
    assert results == [llm.generate("1,", **GREEDY)] * 3


def test_a_tool_call(llm):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    [call] = llm.chat(FRANCE, tools=tools, tool_choice="weather", temperature=0).tool_calls
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})


def test_errors_name_their_cause_and_harm_no_later_call(llm):
    with pytest.raises(TypeError, match=r"no option 'max_token'\. Did you mean 'max_tokens'"):
        llm.generate("Hi", max_token=1)
    with pytest.raises(shardline.RequestError, match="prompt 1: `prompt` cannot be empty"):
        llm.generate(["Hi", "", "Hi"], progress=False)
    with pytest.raises(shardline.RequestError, match="`temperature`"):
        next(llm.generate_stream("Hi", temperature=-1))
    assert llm.generate("Hi", max_tokens=1).finish_reason == "length"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [({"num_shards": 2}, "--num-shards"), ({"dtype": "int3"}, "--dtype must be one of")],
)
def test_a_start_that_fails_says_why(tiny, flags, cause):
    with pytest.raises(shardline.Error, match=cause):
        shardline.LLM(tiny, **flags)


SCRIPT = """
import sys
import shardline

llm = shardline.LLM(sys.argv[1], prefix_caching=False, skip_memory_check=True)
print(len(llm.generate("Hi", max_tokens=3, ignore_eos=True).token_ids), "torch" in sys.modules)
input()
"""


@pytest.mark.parametrize("killed", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_script_needs_no_main_guard_and_leaves_no_process(tiny, tmp_path, killed):
    (path := tmp_path / "script.py").write_text(SCRIPT)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-u", path, tiny], **pipes) as script:
        assert script.stdout.readline() == "3 False\n"
        children = [each.pid for each in psutil.Process(script.pid).children(recursive=True)]
        assert len(children) == 3  # the launcher, the router and a shard
        if killed:
            script.send_signal(signal.SIGKILL)
            wait_until(lambda: not any(map(runs, children)))
        else:
            script.communicate("\n")
            assert script.returncode == 0 and not any(map(runs, children))
