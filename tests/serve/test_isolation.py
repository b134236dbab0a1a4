"""No client learns of another's prompt, and no request takes the server from the others."""

import pytest

from draftloop.data.traffic import user_key
from draftloop.engine.options import Sampling
from draftloop.errors import RequestError
from draftloop.serve import limits
from draftloop.serve.limits import bounded, queue_is_full
from tests.scripted import in_process

KEYS = [{"key": "first"}, {"key": "second"}]


@pytest.fixture(scope="module")
def client(target_folder, tmp_path_factory):
    with in_process(target_folder, tmp_path_factory.mktemp("home"), **{"serve.keys": KEYS}) as own:
        own.headers["Authorization"] = "Bearer first"
        yield own


def cached(client, prompt, key="first", **options):
    body = {"prompt": prompt * 20, "max_tokens": 1} | options
    reply = client.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"})
    return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_prefix_is_shared_only_within_a_key_and_a_salt(client):
    scopes = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}]
    scopes += [scope | {"key": "second"} for scope in scopes]
    assert [cached(client, "pin ", **scope) for scope in scopes] == [0] * 6
    assert [cached(client, "pin ", **scope) for scope in scopes] == [64] * 6


@pytest.mark.parametrize("field", ["user", "safety_identifier"])
def test_a_forgotten_prompt_can_no_longer_be_confirmed(client, field):
    hers, his = field[:4], field[:4].upper()
    cached(client, hers, **{field: "ann"})
    cached(client, his, **{field: "bob"})
    client.endpoint._forget(lambda origin: getattr(origin, field) == user_key("ann"))
    assert (cached(client, hers), cached(client, his)) == (0, 64)


def test_a_drafter_does_not_remember_a_salted_request(client, monkeypatch):
    remembered, drafter = [], client.endpoint.watcher.champion()
    monkeypatch.setattr(drafter, "remember", lambda origin, *_: remembered.append(origin.user))
    cached(client, "one ", user="ann", cache_salt="hers")
    cached(client, "two ", user="bob")
    assert remembered == [user_key("bob")]


@pytest.mark.parametrize(
    ("options", "slow"),
    [
        ({"guided_choice": ["."] * 300_000}, "draftloop.serve.structured.escaped"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}] * 300}]},
            "draftloop.chat.prompt._probed",
        ),
        (
            {
                "tools": [
                    {
                        "type": "function",
                        "function": {"name": "f", "parameters": {"enum": [1] * 2000}},
                    }
                ]
            },
            "draftloop.chat.prompt._probed",
        ),
    ],
    ids=["choices", "calls", "tools"],
)
def test_a_hopeless_request_is_refused_before_the_slow_work(client, monkeypatch, options, slow):
    monkeypatch.setattr(slow, None)
    body = {"messages": [{"role": "user", "content": "hi"}]} | options
    assert client.post("/v1/chat/completions", json=body).status_code == 400


def test_a_large_request_fills_the_queue_only_for_other_large_ones():
    assert not queue_is_full([512], answers=1, capacity=288)
    assert not queue_is_full([512], answers=8, capacity=288)
    assert queue_is_full([512], answers=300, capacity=288)
    assert queue_is_full([1] * 288, answers=1, capacity=288)


@pytest.mark.parametrize(
    ("options", "prompts", "field"),
    [
        ({"n": 128, "logprobs": 20, "max_tokens": 32_000}, [10], "logprobs"),
        ({"n": 8, "logprobs": 20, "prompt_logprobs": 20, "max_tokens": 1}, [30_000], "echo"),
        ({"n": 128, "max_tokens": 32_000}, [10] * 4, "n"),
        ({"n": 128, "max_tokens": 1}, [100_000], "n"),
    ],
)
def test_a_reply_that_would_not_fit_in_memory_is_refused(options, prompts, field):
    with pytest.raises(RequestError, match="Lower n") as refusal:
        bounded(Sampling(**options), prompts, 131_072, explicit=True)
    assert refusal.value.field == field


def test_a_default_length_is_lowered_to_what_fits():
    [many] = bounded(Sampling(n=128, logprobs=20), [10], 32_768, explicit=False)
    [one] = bounded(Sampling(logprobs=20), [10], 32_768, explicit=False)
    assert (many.max_tokens, one.max_tokens) == (limits.LOGPROBS // 21 // 128, 32_758)


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (
            "/v1/completions",
            {"prompt": ["a"] * 4, "n": 128, "max_tokens": 200, "logprobs": 20},
            "logprobs",
        ),
        ("/v1/completions", {"prompt": "a" * 300_000, "n": 128, "echo": True}, "echo"),
        ("/tokenize", {"prompt": "a" * (limits.TOKENIZED + 1)}, "prompt"),
        ("/detokenize", {"tokens": [1] * (limits.TOKENIZED + 1)}, "tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_bounds_hold_over_http(client, path, body, field):
    reply = client.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


def test_a_text_beyond_the_context_can_still_be_counted(client):
    assert client.post("/tokenize", json={"prompt": "a" * 70_000}).json()["count"] == 70_000
