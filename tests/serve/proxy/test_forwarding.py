"""What reaches an upstream through the proxy, and what comes back."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from draftloop.backends.replies import DIALECTS
from draftloop.backends.vllm import DRAFTER_PATH
from draftloop.config import UPSTREAM_KEY
from draftloop.drafters.base import Origin
from draftloop.serve import limits
from draftloop.serve.proxy.exchange import Exchange
from tests.processes import wait_until
from tests.serve.proxy.asking import CHAT, MESSAGES, TEXT, ask, events, stored
from tests.serve.running import metrics, total


def comparable(response):
    streamed = "event-stream" in response.headers["content-type"]
    parts = events(response.text) if streamed else [response.json()]
    own = "id", "created", "speculation"
    return [x if x == "[DONE]" else {k: v for k, v in x.items() if k not in own} for x in parts]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_client_gets_what_the_server_would_have_sent_it(config, upstream, proxy, engine):
    fake, count = upstream(engine=engine), 0
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    with proxy(fake, serve__capture=True) as front, httpx2.Client(trust_env=False) as direct:
        for path, prompt in (TEXT, {"prompt": "a cat"}), (CHAT, {"messages": MESSAGES}):
            for options in {}, {"stream": True}, usage, {"n": 2}, {"return_token_ids": True}:
                body = prompt | options | {"max_tokens": 5, "of_next_year": {"é": [1.5, None]}}
                through = front.http.post(path, json=body)
                assert {name: fake.seen[-1].body[name] for name in body} == body
                theirs = direct.post(fake.url + path, json=body)
                assert comparable(through) == comparable(theirs), (path, options)
                assert through.headers["content-type"] == theirs.headers["content-type"]
                count += 1
        for path, body in (TEXT, b"{"), (CHAT, b'{"model": "other"}'):
            through, theirs = (
                x.post(y + path, content=body) for x, y in [(front.http, ""), (direct, fake.url)]
            )
            assert (through.status_code, through.content) == (theirs.status_code, theirs.content)
            assert through.is_client_error
        assert front.http.get("/v1/models").content == direct.get(f"{fake.url}/v1/models").content
    assert len(stored(config)) == count


def relayed(chunks):
    """What a client that asked for a plain stream gets of vLLM's chunks."""
    exchange = Exchange({"stream": True}, True, Origin(), DIALECTS["vllm"], True, lambda: ("", 1))
    sent = [*(json.dumps(chunk).encode() for chunk in chunks), b"[DONE]"]
    kept = filter(None, (exchange.event(b"data: " + payload) for payload in sent))
    return events(b"".join(event + b"\n\n" for event in kept).decode())[:-1]


def test_usage_that_a_server_forces_on_every_stream_reaches_the_client():
    usage = {"usage": {"completion_tokens": 1}}
    chunks = [{"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}, {"choices": []}]
    found = relayed(chunk | usage for chunk in chunks)
    assert [(x["choices"], x["usage"]) for x in found] == [
        (x["choices"], usage["usage"]) for x in chunks
    ]


def test_a_chunk_that_came_only_for_its_token_ids_is_not_sent():
    empty = {"delta": {}, "logprobs": None, "finish_reason": None, "token_ids": [7]}
    choices = [empty, empty | {"logprobs": {"content": []}}, empty | {"finish_reason": "stop"}]
    found = relayed({"choices": [choice]} for choice in choices)
    assert found == [{"choices": [choice | {"token_ids": None}]} for choice in choices[1:]]


def test_responses_and_metrics_say_what_speculation_did(upstream, proxy):
    fake = upstream()
    with proxy(fake) as front:
        whole = ask(front, max_tokens=9).json()["speculation"]
        streamed = ask(front, max_tokens=9, stream=True, stream_options={"include_usage": True})
        ask(front, max_tokens=9, stream=True)
        assert "return_token_ids" not in fake.seen[-1].body  # since nothing is captured
        fake.reports_acceptance = False
        untold = ask(front, max_tokens=9).json()["speculation"]
        ask(front, model="other")
        found = metrics(front.port)
    counts = {"steps": 4, "drafted": 12, "accepted": 4}
    assert whole == {"drafter": "eagle3", "version": None, "exact": True} | counts
    assert events(streamed.text)[-2]["speculation"] == whole
    assert untold == whole | {"steps": None, "drafted": None, "accepted": None}
    expected = {
        "vllm:request_success_total": 4,
        "vllm:prompt_tokens_total": 4 * len("a cat"),
        "vllm:generation_tokens_total": 4 * 9,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:spec_decode_num_accepted_tokens_total": 3 * 4,
        "draftloop:step_tokens_total": 3 * 8,
        "draftloop:refused_requests_total": 1,
    }
    assert {name: total(found, name) for name in expected} == expected


def test_only_the_listed_paths_of_the_given_servers_are_reached(upstream, proxy, monkeypatch):
    fake, bystander = upstream(), upstream()
    for name in "HTTP_PROXY", "http_proxy", "ALL_PROXY":
        monkeypatch.setenv(name, bystander.url)
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("no_proxy", raising=False)
    with proxy(fake) as front:
        assert ask(front).is_success
        for path in DRAFTER_PATH, "/v1/models/%2e%2e/draftloop/drafter", "/collective_rpc":
            for method in "GET", "PUT", "POST":
                refusal = front.http.request(method, path)
                assert (refusal.status_code, refusal.json()["error"]["code"]) == (404, None)
        fake.redirect = bystander.url
        redirected = ask(front)
    assert redirected.status_code == 502 and "location" not in redirected.headers
    assert bystander.seen == []


def test_without_keys_of_its_own_the_proxy_leaves_the_check_to_the_server(
    upstream, proxy, monkeypatch
):
    monkeypatch.setenv(UPSTREAM_KEY, "theirs")
    fake = upstream(key="theirs")
    with proxy(fake) as front:
        assert ask(front).status_code == 401
        assert ask(front, headers={"Authorization": "Bearer theirs"}, cache_salt="s").is_success
        assert fake.seen[-1].body["cache_salt"] == "s"
        ask(front, headers={"Authorization": "Bearer theirs", "X-Draftloop-Route": "sql"})
        assert fake.seen[-1].body["cache_salt"]


def test_with_keys_the_server_sees_only_its_own_and_a_salt_for_each_client(
    upstream, proxy, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv(UPSTREAM_KEY, "upstream-secret")
    fake, keys = upstream(key="upstream-secret"), [{"key": "ann"}, {"key": "bob", "route": "sql"}]
    with proxy(fake, serve__keys=keys) as front:
        for key, salt in ("ann", None), ("ann", None), ("ann", "s"), ("bob", None):
            headers = {"Authorization": f"Bearer {key}", "X-Api-Key": key}
            assert ask(front, headers=headers, cache_salt=salt).is_success
        assert front.http.post(TEXT, content=b"{", headers=headers).status_code == 400
        assert fake.url not in front.http.get("/drafters", headers=headers).text
        assert ask(front, headers={"Authorization": "Bearer upstream-secret"}).status_code == 401
        paths = "/health", "/v1/models", "/metrics", "/drafters", "/nowhere"
        assert [front.http.get(path).status_code for path in paths] == [200, 401, 401, 401, 401]
        assert "secret" not in repr(front.config)
    assert [x.headers.get("x-api-key") for x in fake.seen] == [None] * 4
    first, again, *others = (x.body["cache_salt"] for x in fake.seen)
    assert first == again and len({first, *others}) == 3
    assert "request=" in caplog.text
    assert "upstream-secret" not in caplog.text and "a cat" not in caplog.text


def test_a_large_body_or_a_full_queue_is_refused_by_the_proxy(upstream, proxy):
    fake = upstream()
    fake.delay = 0.05
    with proxy(fake) as front:
        assert ask(front, max_tokens=1, image="a" * 2 * limits.BODY_BYTES).is_success
        assert front.http.post(TEXT, content=b" " * ((64 << 20) + 1)).status_code == 413
        front.capacity = 1
        with front.http.stream(
            "POST", TEXT, json={"prompt": "a", "stream": True, "max_tokens": 999}
        ):
            refusal = ask(front)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    assert len(fake.seen) == 2


def test_load_goes_to_the_least_busy_server_and_a_hang_up_cancels_the_answer(
    config, upstream, proxy
):
    fakes, long = [upstream(), upstream()], {"prompt": "a", "max_tokens": 9999}
    with proxy(*fakes, serve__capture=True) as front:
        fakes[0].delay = fakes[1].delay = 0.01
        with front.http.stream("POST", TEXT, json=long | {"stream": True}):
            busy, idle = fakes if fakes[0].seen else fakes[::-1]
            for _ in range(6):
                ask(front, max_tokens=1)
            assert (len(busy.seen), len(idle.seen), busy.active) == (1, 6, 1)
        wait_until(lambda: not busy.active, 10)
        with pytest.raises(httpx2.ReadTimeout):
            front.http.post(TEXT, json=long, timeout=0.2)
        wait_until(lambda: not front.outstanding, 10)
        assert total(metrics(front.port), "draftloop:cancelled_requests_total") == 2
    assert len(stored(config)) == 6


@pytest.mark.parametrize("cleanly", [False, True])
def test_a_server_that_breaks_off_gives_that_client_an_error_event(
    config, upstream, proxy, cleanly
):
    fake = upstream()
    fake.cut_after, fake.cuts_cleanly = 2, cleanly
    with proxy(fake, serve__capture=True) as front:
        *chunks, last = events(ask(front, stream=True, max_tokens=3).text)
        assert total(metrics(front.port), "draftloop:refused_requests_total", status="502") == 1
        assert ask(front).is_success
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["a", "bc"]
    assert last["error"]["type"] == "server_error"
    assert len(stored(config)) == 1


def test_a_broken_messages_stream_ends_with_the_event_that_anthropics_clients_raise(
    upstream, proxy
):
    fake = upstream()
    fake.cut_after = 2
    with proxy(fake) as front:
        text = front.http.post("/v1/messages", json={"prompt": "a", "stream": True}).text
    name, data = text.split("\n\n")[-2].split("\n")
    found = json.loads(data.removeprefix("data: "))
    assert (name, found["type"], found["error"]["type"]) == ("event: error", "error", "api_error")


def test_the_proxys_own_keys_and_errors_are_anthropics_on_its_path(upstream, proxy):
    with proxy(upstream(), serve__keys=[{"key": "k"}]) as front:
        refused, served = (
            front.http.post("/v1/messages", json={"prompt": "a"}, headers={"x-api-key": key})
            for key in "xk"
        )
    assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")
    assert served.json()["choices"]


def test_a_request_goes_elsewhere_if_its_server_dies_before_it_answers(upstream, proxy):
    fakes = [upstream(), upstream()]
    fakes[0].delay = fakes[1].delay = 100
    with proxy(*fakes, serve__poll_seconds=1000) as front, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, front)
        wait_until(lambda: fakes[0].active or fakes[1].active)
        dying, other = fakes if fakes[0].active else fakes[::-1]
        other.delay = 0
        dying.stop()
        assert answer.result().is_success
        assert all(ask(front).is_success for _ in range(4))
    assert len(other.seen) == 5


def test_a_server_that_is_down_is_used_again_unless_it_returns_with_another_model(
    config, upstream, proxy
):
    fake = upstream()
    with proxy(fake) as front:
        fake.stop()
        refusal = ask(front)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "5")
        assert fake.url not in refusal.text
        wait_until(lambda: front.http.get("/health").status_code == 503)
        assert total(metrics(front.port), "draftloop:upstreams_down") == 1
        assert front.failure is None  # a new replica would do no better

        def error():
            return front.http.get("/drafters").json()["replicas"][0]["upstreams"][0]["error"]

        fake.model = fake.root = "another"
        fake.start()
        wait_until(lambda: "serves another" in (error() or ""))
        assert ask(front).status_code == 503
        fake.model = fake.root = config.target
        wait_until(lambda: front.http.get("/health").is_success and not error())
        assert ask(front).is_success
