"""The HTTP routes, through the official client, on a real server but without Ray."""

import gc
import json
import time
import weakref
from dataclasses import replace

import openai
import pytest

from draftloop.config import load_config
from draftloop.engine.options import Sampling
from draftloop.serve.limits import BODY_BYTES
from tests import tiny
from tests.processes import call, wait_until
from tests.serve.running import running
from tests.stores import DAMAGE, damaged, register

HELLO = [{"role": "user", "content": "red cat"}]


@pytest.fixture(scope="module")
def server(target_folder, tmp_path_factory):
    settings = {"home": tmp_path_factory.mktemp("home"), "target": str(target_folder)}
    with running(
        load_config([], settings | {"engine.device": "cpu", "engine.budget": 5})
    ) as endpoint:
        yield endpoint


def chat(server, **options):
    options = {"messages": HELLO, "temperature": 0, "max_tokens": 60} | options
    return server.client.chat.completions.create(model=server.name, **options)


def test_a_chat_answer_is_the_engines_and_reports_its_speculation(server, target):
    [plain] = tiny.run(target, [tiny.encode(target, "red cat")], Sampling(max_tokens=60))
    fast, slow = chat(server), chat(server, extra_body={"speculation": False})
    for response in (fast, slow):
        assert response.choices[0].message.content == target.source.decode(plain.answer)
        assert response.choices[0].finish_reason == plain.finish_reason
        assert response.usage.completion_tokens == len(plain.answer)
        assert response.usage.prompt_tokens == plain.prompt_length
    idle = {"drafter": "none", "version": None, "steps": plain.steps, "drafted": 0, "accepted": 0}
    assert slow.speculation == idle | {"exact": True}
    assert (fast.speculation["drafter"], fast.speculation["version"]) == ("lookup", None)
    assert 0 < fast.speculation["accepted"] <= fast.speculation["drafted"]
    assert fast.speculation["steps"] < plain.steps


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 3, "top_p": 0.9}])
def test_a_chat_stream_adds_up_to_the_whole_answer(server, options):
    whole = chat(server, **options)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **options)
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + [whole.choices[0].finish_reason]
    assert (last.choices, last.usage, last.speculation) == ([], whole.usage, whole.speculation)


def test_a_text_completion_uses_no_template_and_streams_too(server, target):
    [plain] = tiny.run(target, [target.source.encode("the owl")], Sampling(max_tokens=16))
    options = {"model": server.name, "prompt": "the owl", "temperature": 0}
    whole = server.client.completions.create(**options).choices[0].text
    chunks = server.client.completions.create(**options, stream=True)
    assert whole == "".join(c.choices[0].text for c in chunks) == target.source.decode(plain.answer)


def test_what_clients_send_by_default_is_accepted(server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "red cat"}]}]
    neutral = {"n": 1, "stop": None, "frequency_penalty": 0.0, "logprobs": False, "user": "u"}
    response = chat(server, messages=parts, max_tokens=None, max_completion_tokens=60, **neutral)
    assert response.choices == chat(server).choices


def test_n_gives_distinct_choices_that_stream_as_they_come_whole(server):
    options = {"n": 3, "temperature": 1, "seed": 5, "logprobs": True, "top_logprobs": 2}
    whole, chunks = chat(server, **options), list(chat(server, stream=True, **options))
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert whole.choices[0] == chat(server, **options | {"n": 1}).choices[0]
    assert whole.usage.completion_tokens == sum(len(c.logprobs.content) for c in whole.choices)
    for index, choice in enumerate(whole.choices):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [e for part in parts for e in part.logprobs.content] == choice.logprobs.content
        assert (parts[0].delta.role, parts[-1].finish_reason) == ("assistant", choice.finish_reason)


def test_a_chat_answers_token_bytes_spell_its_text(server):
    choice = chat(server, logprobs=True, top_logprobs=1, logit_bias={"256": -100}).choices[0]
    entries = choice.logprobs.content
    spelled = bytes(byte for entry in entries for byte in entry.bytes)
    assert spelled.decode(errors="replace") == choice.message.content
    assert all(len(entry.top_logprobs) == 1 for entry in entries)


def test_an_echoed_prompt_is_scored_from_its_second_token(server):
    options = {"prompt": "né", "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    choice = server.client.completions.create(model=server.name, **options).choices[0]
    scores = choice.logprobs
    assert choice.text.startswith("né")
    assert scores.tokens[:3] == ["n", r"bytes:\xc3", r"bytes:\xa9"]
    assert scores.text_offset == [0, 1, 2, 2]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values())


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == [server.name]
    assert call(server.port, "/health") == (200, {"status": "ok"})


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, "messages"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 250}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {"259": 1}}, "logit_bias"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"echo": True}, "echo"),
        ({"logprobs": 0}, "logprobs"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json"),
        ({"guided_json": {"$ref": "other.json"}}, "guided_json"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": {"description": "x" * 300_000}}, "guided_json"),
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, "tools"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": HELLO * 10_001}, "messages"),
        ({"messages": [{"role": "user", "content": "x " * 1_500_000}]}, "messages"),
        ({"metadata": json.loads("[" * 150 + "]" * 150)}, "metadata"),
        ({"n": 129}, "n"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"use_beam_search": True}, "use_beam_search"),
        (b"[" * 100_000, None),
        (b"{", None),
        (b"[]", None),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', None),
    ],
    ids=lambda value: str(value)[:50],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_400_in_openais_shape(server, change, field, stream):
    body = change if isinstance(change, bytes) else {"messages": HELLO, "stream": stream} | change
    status, reply = call(server.port, "/v1/chat/completions", body)
    assert (status, set(reply["error"])) == (400, {"message", "type", "param", "code"})
    assert (reply["error"]["param"], reply["error"]["type"]) == (field, "invalid_request_error")


def test_other_refusals_have_that_shape_too(server):
    with pytest.raises(openai.NotFoundError) as refusal:
        server.client.chat.completions.create(model="other", messages=HELLO)
    assert refusal.value.code == "model_not_found"
    assert call(server.port, "/v1/embeddings", {})[1]["error"]["message"] == "Not Found"
    assert call(server.port, "/v1/completions", b" " * (BODY_BYTES + 1))[0] == 413


def slowed(engine, monkeypatch):
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: time.sleep(0.02) or step())


def test_hanging_up_cancels_the_request(server, monkeypatch):
    slowed(server.engine, monkeypatch)
    with chat(server, stream=True, max_tokens=200, extra_body={"ignore_eos": True}) as stream:
        next(stream)
        [request] = server.engine.scheduler.running
    wait_until(lambda: not server.engine.busy)
    assert request.finish_reason == "cancelled"


def test_a_failed_engine_answers_with_errors_and_fails_its_health_check(config, monkeypatch):
    with running(config) as server:
        monkeypatch.setattr(server.engine, "step", lambda: 1 / 0)
        with pytest.raises(openai.APIError, match="engine failed"):
            list(chat(server, stream=True))
        with pytest.raises(openai.InternalServerError):
            chat(server)
        assert call(server.port, "/health")[0] == 503


def test_a_request_ends_on_its_version_which_is_then_freed(config, route, checkpoint, monkeypatch):
    route.promote(register(route, checkpoint))
    register(route, checkpoint)
    with running(config) as server:
        slowed(server.engine, monkeypatch)
        old = weakref.ref(server.watcher.champion())
        long = {"max_tokens": 200, "extra_body": {"ignore_eos": True}}
        stream = chat(server, stream=True, stream_options={"include_usage": True}, **long)
        next(stream)
        route.promote(2)
        server.watcher.poll()
        assert server.engine.busy
        assert chat(server, max_tokens=2).speculation["version"] == 2
        assert list(stream)[-1].speculation["version"] == 1
        wait_until(lambda: gc.collect() >= 0 and old() is None)


def test_a_damaged_champion_is_refused_and_serving_goes_on(config, route, checkpoint, tmp_path):
    route.promote(register(route, checkpoint))
    with running(config) as server:
        expected = chat(server).choices
        for fault in DAMAGE:
            route.promote(register(route, damaged(checkpoint, tmp_path, fault)))
            wait_until(lambda: server.watcher.poll() or fault in (server.watcher.error or ""))  # noqa: B023
            response = chat(server)
            assert (response.choices, response.speculation["version"]) == (expected, 1)
    with running(config) as newcomer:
        [status] = call(newcomer.port, "/drafters")[1]["replicas"]
        assert (status["drafter"], "is refused" in status["error"]) == ("lookup", True)


def test_a_version_that_could_not_be_fetched_is_tried_again(config, route, checkpoint):
    with running(config) as server:
        version = register(route, checkpoint)
        away = (config.home / "artifacts").rename(config.home / "away")
        route.promote(version)
        server.watcher.poll()
        assert "Cannot fetch" in server.watcher.error
        away.rename(config.home / "artifacts")
        server.watcher.poll()
        assert (server.watcher.champion().version, server.watcher.error) == (1, None)


def test_a_pinned_drafter_ignores_the_alias(config, route, checkpoint):
    register(route, checkpoint)
    route.promote(register(route, checkpoint))
    with running(replace(config, drafter="1")) as server:
        assert chat(server).speculation["version"] == 1
