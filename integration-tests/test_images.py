"""Images on a real server. `make parity` runs every family."""

import os
import signal
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import anthropic
import openai
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from servers import Server, wait_until
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.vision_checkpoints import (
    VISION_FAMILIES,
    by_transformers,
    make_vision_checkpoint,
    noise,
    saved,
)

FIRST, *OTHERS = VISION_FAMILIES
FAMILIES = [*(pytest.param(each, marks=pytest.mark.long) for each in OTHERS), FIRST]
FLAGS = (
    "--dtype float32 --num-shard 2 --threads 1 --max-batch-total-tokens 512 "
    "--max-batch-prefill-tokens 75 --image-cache-tokens 150 --waiting-served-ratio 0 --max-images 3"
)
IMAGES = [noise(200, 90), noise(50, 130, seed=1), noise(1, 1, seed=2), noise(99, 99, seed=3)]
NEW = 40
ENCODED = "shardline_encoded_image_tokens_total"

every_family = pytest.mark.parametrize("server", FAMILIES, indirect=True)
one_family = pytest.mark.parametrize("server", [FIRST], indirect=True)


def url_of(image, format="PNG", **options):
    return f"data:image/png;base64,{b64encode(saved(image, format, **options)).decode()}"


def user(*parts):
    """A part is a text, an image, or a list of one URL."""
    parts = [[url_of(part)] if isinstance(part, Image.Image) else part for part in parts]
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part[0]}}
        for part in parts
    ]
    return {"role": "user", "content": content}


CHATS = [
    [user("Compare ", IMAGES[0], " with ", IMAGES[1], IMAGES[2], " please.")],
    [user(IMAGES[1], "And?"), {"role": "assistant", "content": "No."}, user(IMAGES[3])],
    [user(IMAGES[3], "What is it?")],
    [user(IMAGES[0], "What is it?")],
    [user("No picture at all. " * 4)],
]


def post(server, messages, salt="", new=NEW, **fields):
    options = {"temperature": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    body = {"messages": messages, "max_tokens": new, "cache_salt": salt, **options, **fields}
    return server.client.post("/v1/chat/completions", json=body)


def ask(*arguments, **fields):
    reply = post(*arguments, **fields)
    assert reply.status_code == 200, reply.text
    (choice,) = reply.json()["choices"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return reply.json()["usage"]["prompt_tokens"], choice["token_ids"], logprobs


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("host")).joinpath("a.png").write_bytes(saved(IMAGES[3]))
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as host:
        Thread(target=host.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{host.server_port}"
        host.shutdown()


@pytest.fixture(scope="module")
def server(request, tmp_path_factory, host):
    folder = tmp_path_factory.mktemp("vision")
    oracle = make_vision_checkpoint(folder, request.param)
    with Server("--model-id", folder, "--image-hosts", host, *FLAGS.split()) as server:
        server.model, server.processor = oracle
        server.alone = [ask(server, chat, "alone") for chat in CHATS]
        yield server


def start_together(server, clients, salt):
    accepted = server.metrics()["tgi_request_input_length_count"] + len(CHATS)
    with server.paused():
        replies = [clients.submit(ask, server, chat, salt, 90) for chat in CHATS]
        server.wait_for_metrics(tgi_request_input_length_count=accepted)
    return replies


def beginnings(replies):
    return [(n, ids[:NEW], scores[:NEW]) for n, ids, scores in (each.result() for each in replies)]


@every_family
def test_greedy_tokens_and_logprobs_are_transformers(server):
    for chat, images, found in zip(CHATS, (IMAGES[:3], IMAGES[1::2]), server.alone, strict=False):
        prompt = server.processor.tokenizer.apply_chat_template(chat, tokenize=False)
        length, ids, logprobs = by_transformers(server.model, server.processor, prompt, images, NEW)
        assert found == (length, ids, pytest.approx(logprobs, abs=1e-4))


@every_family
def test_load_and_preemption_change_no_bit(server, clients):
    before = server.metrics()["shardline_preemptions_total"]
    assert beginnings(start_together(server, clients, "load")) == server.alone
    assert server.metrics()["shardline_preemptions_total"] > before


@every_family
def test_nor_does_a_shards_death(server, clients):
    before, steps = server.metrics(), 'tgi_batch_inference_success{method="decode"}'
    replies = start_together(server, clients, "death")
    wait_until(lambda: server.metrics()[steps] > before[steps] + 2)
    os.kill(server.pid("shard-1"), signal.SIGKILL)
    assert beginnings(replies) == server.alone
    assert server.metrics()["shardline_restarts_total"] == before["shardline_restarts_total"] + 1


@every_family
def test_caches_are_keyed_on_pixels(server):
    image, other = noise(99, 99, seed=7), noise(99, 99, seed=8)
    first = post(server, [user(image, "What is it?")], "pixels", 1)
    assert "image_encoding" in first.headers["server-timing"]
    before = server.metrics()[ENCODED]
    same = [url_of(image, "WEBP", lossless=True)]
    again = post(server, [user(same, "What is it? And why?")], "pixels", 1)
    assert again.json()["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32
    assert ask(server, [user("Elsewhere: ", same)], "pixels") != ask(server, [user("Elsewhere: ")])
    assert server.metrics()[ENCODED] == before
    assert "image_encoding" in post(server, [user(image)], "other", 1).headers["server-timing"]
    changed = [user(other, "What is it?")]
    assert ask(server, changed, "pixels") == ask(server, changed, "afresh")


@one_family
def test_every_api_takes_an_image(server, host):
    url, (length, ids, _) = url_of(IMAGES[3]), server.alone[2]
    assert ask(server, [user([f"http://{host}/a.png"], "What is it?")]) == server.alone[2]
    text = post(server, CHATS[2], new=4).json()["choices"][0]["message"]["content"]

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any")
    parts = [
        {"type": "input_image", "image_url": url},
        {"type": "input_text", "text": "What is it?"},
    ]
    respond = partial(client.responses.create, model="any", temperature=0, max_output_tokens=4)
    response = respond(input=[{"role": "user", "content": parts}])
    assert (response.usage.input_tokens, response.output_text) == (length, text)
    assert respond(previous_response_id=response.id, input="And?").usage.input_tokens > length

    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What is it?"}]
    body = {"model": "any", "messages": [{"role": "user", "content": blocks}]}
    messages = anthropic.Anthropic(base_url=server.url, api_key="any").messages
    assert (
        messages.create(**body, max_tokens=4, extra_body={"temperature": 0}).content[0].text == text
    )
    assert messages.count_tokens(**body).input_tokens == length

    inputs = f"<|im_start|>user\n![]({url})What is it?<|im_end|>\n<|im_start|>assistant"
    body = {"inputs": inputs, "parameters": {"max_new_tokens": 4, "details": True}}
    tokens = server.client.post("/generate", json=body).json()["details"]["tokens"]
    assert [token["id"] for token in tokens] == ids[:4]


@one_family
def test_a_phones_photograph_gets_through(server):
    photograph = Image.effect_noise((4000, 3000), 20).convert("RGB")
    assert len(url := url_of(photograph, "JPEG", quality=90)) > 4_000_000
    assert ask(server, [user([url])], new=1)[0] > 48


@one_family
@pytest.mark.parametrize(
    ("parts", "fields", "complaint"),
    [
        ([IMAGES[2], ["data:image/png;base64,AAAA"]], {}, "image 2 is not JPEG, PNG"),
        ([Image.new("1", (9000, 9000))], {}, "--max-image-pixels is 64000000"),
        ([noise(900, 2)], {}, "a shape that this model cannot take"),
        ([IMAGES[2]] * 4, {}, "a prompt may have 3 (--max-images)"),
        ([IMAGES[2], "<|image_pad|>"], {}, "may not hold that token"),
        ([IMAGES[0]], {"truncate_prompt_tokens": 30}, "cut by truncation"),
        ([*IMAGES[:2], "x" * 450], {}, "(--max-input-tokens)"),
    ],
)
def test_what_cannot_be_served_is_a_400(server, parts, fields, complaint):
    reply = post(server, [user(*parts)], **fields)
    assert (reply.status_code, complaint in reply.json()["error"]["message"]) == (400, True)


@pytest.mark.long
def test_smolvlm_gives_transformers_tokens():
    model_id, question = "HuggingFaceTB/SmolVLM-256M-Instruct", "What colour is the circle?"
    picture = Image.new("RGB", (800, 200), "white")
    ImageDraw.Draw(picture).ellipse((320, 20, 480, 180), "red")
    processor = AutoProcessor.from_pretrained(model_id)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    model = AutoModelForImageTextToText.from_pretrained(model_id, dtype=torch.float32)
    length, ids, logprobs = by_transformers(model, processor, prompt, [picture], 12)
    assert "red" in processor.decode(ids).lower()
    with Server("--model-id", model_id, "--dtype", "float32") as server:
        found = ask(server, [user(picture, question)], new=12)
    assert found == (length, ids, pytest.approx(logprobs, abs=1e-3))


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "complaint"), [("no Pillow", "shardline[images]"), ("no tower", "did not load")]
)
def test_without_a_tower_text_is_still_served(tmp_path, monkeypatch, fault, complaint):
    make_vision_checkpoint(tmp_path, FIRST)
    if fault == "no Pillow":
        (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['PIL'] = None")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    else:
        tensors = load_file(path := tmp_path / "model.safetensors")
        save_file({k: v.clone() for k, v in tensors.items() if "patch_embed" not in k}, path)
    with Server("--model-id", tmp_path) as server:
        assert post(server, CHATS[-1], new=2).status_code == 200
        reply = post(server, CHATS[2])
    assert (reply.status_code, complaint in reply.text) == (400, True)


@pytest.mark.long
def test_a_large_image_is_scaled_down(tmp_path):
    make_vision_checkpoint(tmp_path, FIRST)
    with Server("--model-id", tmp_path, "--max-image-tokens", 9) as server:
        ask(server, [user(noise(800, 800))], new=1)
        assert server.metrics()[ENCODED] == 9
