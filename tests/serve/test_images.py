"""Images through each API, what is kept of them, and that they hold up no other request."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from draftloop import LLM
from draftloop.data import traffic
from draftloop.data.hidden_states import Prefill, within
from draftloop.data.samples import Samples
from draftloop.data.traces import read_traces
from draftloop.data.traffic import Selection, user_key
from draftloop.engine.config import EngineConfig
from draftloop.models.vision.prompts import images_of
from draftloop.serve import limits
from tests.processes import wait_until
from tests.scripted import in_process
from tests.vision import PLACEHOLDER, asking, picture, saved, url

CHAT = "/v1/chat/completions"
FILE = saved(picture(0))
BLOCK = {"type": "image", "source": {"type": "base64", "data": url(FILE).partition(",")[2]}}
CAPTURING = {"serve.capture": True, "capture.flush_seconds": 0.05, "serve.poll_seconds": 0.05}


@pytest.fixture(scope="module")
def client(vision_folders, tmp_path_factory):
    home, settings = tmp_path_factory.mktemp("home"), {"engine.max_images": 2}
    with in_process(vision_folders("idefics3"), home, **settings) as client:
        yield client


@pytest.fixture
def tiles(client, monkeypatch):
    """The tiles that the encoder is given."""
    encoder, given = client.endpoint.engine.target.encoder, []
    encode = encoder._encode
    monkeypatch.setattr(encoder, "_encode", lambda tile: given.append(tile) or encode(tile))
    return given


def ask(client, *parts, **fields):
    body = {"messages": [asking(*parts)], "max_tokens": 12, "temperature": 0}
    return client.post(CHAT, json=body | fields)


def said(reply):
    return reply.raise_for_status().json()["choices"][0]["message"]["content"]


def test_each_api_and_the_library_give_the_same_answer(client, vision_folders, tmp_path):
    def turn(image, kind):
        return [{"role": "user", "content": [image, {"type": kind, "text": "What?"}]}]

    text = said(chat := ask(client, FILE, "What?", n=2))
    assert text != said(ask(client, picture(1), "What?"))
    items = turn({"type": "input_image", "image_url": url(FILE), "detail": "auto"}, "input_text")
    body = {"input": items, "max_output_tokens": 12, "temperature": 0}
    assert client.post("/v1/responses", json=body).json()["output"][0]["content"][0]["text"] == text
    body = {"messages": turn(BLOCK, "text"), "max_tokens": 12, "temperature": 0}
    assert client.post("/v1/messages", json=body).json()["content"][0]["text"] == text
    counted = client.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]
    tokens = client.post("/tokenize", json={"messages": body["messages"]}).json()["tokens"]
    assert counted == len(tokens) == chat.json()["usage"]["prompt_tokens"]
    settings = {"engine.device": "cpu", "engine.tuned": False}
    llm = LLM(vision_folders("idefics3"), "none", home=tmp_path, settings=settings)
    [completion] = llm.chat([asking(FILE, "What?")], max_tokens=12)
    assert (completion.text, completion.prompt_tokens) == (text, tokens)


def test_a_tools_result_can_hold_an_image(client):
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [BLOCK]}
    turns = [("user", "Look."), ("assistant", [call]), ("user", [result])]
    body = {"messages": [{"role": role, "content": x} for role, x in turns]}
    assert PLACEHOLDER in client.post("/tokenize", json=body).json()["tokens"]
    client.post("/v1/messages", json=body | {"max_tokens": 2}).raise_for_status()


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ((FILE, FILE[:900]), "image 2: it is damaged"),
        ((FILE,) * 3, "3 images, and the limit is 2"),
        ((picture(9), "a" * 490), "exceed the context"),
    ],
)
def test_a_bad_request_fails_before_anything_is_encoded(client, tiles, parts, cause):
    reply = ask(client, *parts)
    assert (reply.status_code, tiles) == (400, []) and cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (200, 1), (3, 3)])
def test_a_picture_of_any_shape_is_answered(client, size):
    ask(client, picture(0, *size)).raise_for_status()


def test_a_url_is_refused_and_a_text_model_says_what_it_is(client, ferry):
    part = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}
    for server, cause in (client, "no URL or path is read"), (ferry, "it is a text model"):
        reply = server.post(CHAT, json={"messages": [{"role": "user", "content": [part]}]})
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_a_body_may_be_as_large_as_a_photo_needs(client):
    ask(client, FILE + bytes(limits.BODY_BYTES)).raise_for_status()


def test_an_image_is_encoded_once_for_those_who_may_share_it(client, tiles):
    def encodes(seed, **fields):
        before = len(tiles)
        ask(client, picture(seed), **fields).raise_for_status()
        return len(tiles) > before

    assert [encodes(10), encodes(10), encodes(10, cache_salt="a")] == [True, False, True]
    assert [encodes(11, store=False), encodes(11)] == [True, True]


def test_a_busy_encoder_holds_up_no_text_and_no_refusal(client, monkeypatch):
    encoder, images = client.endpoint.engine.target.encoder, client.endpoint.images
    encode, go_on = encoder._encode, threading.Event()
    monkeypatch.setattr(encoder, "_encode", lambda tile: go_on.wait() and encode(tile))
    monkeypatch.setattr(limits, "IMAGE_REQUESTS", 41)
    with ThreadPoolExecutor(41) as threads:  # more than asyncio's own pool has
        try:
            waiting = [threads.submit(ask, client, picture(20), max_tokens=1) for _ in range(40)]
            wait_until(lambda: len(images._places) == 40)
            assert [ask(client, x).status_code for x in ("a", b"damaged")] == [200, 400]
            waiting.append(threads.submit(ask, client, picture(20), max_tokens=1))
            wait_until(lambda: len(images._places) == 41)
            assert [ask(client, x).status_code for x in ("a", FILE)] == [200, 429]
        finally:
            go_on.set()
    assert {reply.result().status_code for reply in waiting} == {200}


def test_a_request_that_is_forgotten_while_it_waits_leaves_nothing_cached(client, monkeypatch):
    endpoint, began, go_on = client.endpoint, threading.Event(), threading.Event()
    encode = (encoder := endpoint.engine.target.encoder)._encode
    monkeypatch.setattr(encoder, "_encode", lambda x: began.set() or (go_on.wait() and encode(x)))
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(ask, client, picture(30), user="ann")
        began.wait()
        endpoint._forget(lambda origin: origin.user == user_key("ann"))
        go_on.set()
    assert reply.result().is_success and not encoder._cache
    assert ask(client, picture(30)).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def stored(home):
    return [trace for file in home.glob("traffic/*/*.parquet") for trace in read_traces(file)]


def test_by_default_a_request_with_an_image_is_not_captured(vision_folders, tmp_path):
    with in_process(vision_folders("idefics3"), tmp_path, **CAPTURING) as client:
        ask(client, FILE, "What?").raise_for_status()
        client.post("/v1/completions", json={"prompt": "a <image>"}).raise_for_status()
        ask(client, "Why?").raise_for_status()
    [trace] = stored(tmp_path)
    assert PLACEHOLDER not in trace.text


def test_a_captured_image_gives_the_same_sample_again_until_it_is_forgotten(
    vision_folders, tmp_path
):
    settings = CAPTURING | {"capture.images": True}
    with in_process(vision_folders("gemma3"), tmp_path, **settings) as client:
        target = client.endpoint.engine.target
        ask(client, picture(1), "Who?", store=False).raise_for_status()
        ask(client, FILE, "What?", user="ann").raise_for_status()
        [file] = wait_until(lambda: [*tmp_path.glob("traffic/*/*.safetensors")])
        [trace], handed = stored(tmp_path), Samples([(file, 0)])[0]
        assert [image.file for image in images_of(trace.text)] == [FILE]
        states = Prefill(target, EngineConfig(), client.endpoint._first_taps)
        whole, cut = states.samples(within(trace, size, PLACEHOLDER) for size in (512, 40))
        assert whole.text == handed.text and PLACEHOLDER not in whole.text + cut.text
        torch.testing.assert_close(whole.hidden, handed.hidden, atol=0.05, rtol=0.02)
        assert target.encoder._cache
        traffic.forget(tmp_path, Selection(0, time.time(), user_key("ann")))
        wait_until(lambda: not target.encoder._cache)
        assert client.endpoint.capture._image_bytes == 0
    assert not [x for x in tmp_path.glob("traffic/*/*") if x.suffix in (".parquet", ".safetensors")]
