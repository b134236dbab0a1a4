"""What the proxy captures, and which version and arm it credits."""

import json
import time
from collections import Counter

import pytest

from draftloop.backends.replies import DIALECTS
from draftloop.data import traffic
from draftloop.data.traffic import Selection, Traffic, user_key
from draftloop.drafters.base import Origin
from draftloop.registry.standing import CANARY, CHALLENGER, Trial
from draftloop.rollout.server import Label
from draftloop.serve.proxy.exchange import Exchange
from tests.processes import wait_until
from tests.serve.proxy.asking import CHAT, TEXT, ask, prompts, stored
from tests.serve.running import metrics, total
from tests.stores import register


def version(fake):
    return (label := Label.parse(fake.label)) and label.version


def test_a_trace_has_the_servers_tokens_and_acceptance(
    config, route, checkpoint, target, upstream, proxy
):
    route.promote(register(route, checkpoint))
    with proxy(upstream(), serve__capture=True) as front:
        options = {"user": "ann", "safety_identifier": 7, "seed": 3, "stop": ["a secret"]}
        reply = ask(front, max_tokens=6, **options).json()
        ask(front, headers={"X-Draftloop-Route": "sql"}, stream=True)
    trace, other = stored(config)
    assert bytes(trace.text) == b"a catabcdef" and trace.prompt_length == 5
    assert (trace.accepted, trace.drafted_steps) == ([1, 1, 0], 3)
    assert (trace.drafter_version, trace.arm, reply["speculation"]["version"]) == (1, "champion", 1)
    assert (trace.user, trace.safety_identifier) == (user_key("ann"), user_key("7"))
    assert json.loads(trace.sampling) == {"max_tokens": 6, "seed": 3}
    assert (other.route, other.arm) == ("sql", None)
    assert len(Traffic(config.home, route.name).entries(target.source.fingerprint)) == 1


def test_only_the_targets_own_text_is_stored_and_only_if_its_sender_allows(config, upstream, proxy):
    fake = upstream(drafter=None)
    fake.plugin = False  # a stock server will do
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}]
    with proxy(fake, serve__capture=True, serve__poll_seconds=1000) as front:
        assert ask(front, "kept").json()["speculation"]["drafter"] == "unknown"
        replies = [ask(front, store=False), ask(front, lora_path="a"), ask(front, user="ann")]
        replies.append(front.http.post(CHAT, json={"messages": picture}))
        traffic.forget(config.home, Selection(0, time.time(), user_key("ann")))
        fake.model = "adapter"  # it now answers to a name that the probe did not list
        replies.append(ask(front, model="adapter"))
    assert all(reply.is_success for reply in replies)
    assert prompts(config) == ["kept"]
    assert stored(config)[0].accepted == []


def test_promote_rollback_and_a_restart_take_effect_without_learn(
    route, checkpoint, upstream, proxy
):
    fake, (first, second) = upstream(), [register(route, checkpoint) for _ in range(2)]
    route.promote(first)
    with proxy(fake) as front:
        assert version(fake) == first
        for change, expected in (
            (lambda: route.promote(second), second),
            (route.rollback, first),
            (fake.restart, first),
        ):
            change()
            wait_until(lambda expected=expected: version(fake) == expected)
            wait_until(
                lambda expected=expected: ask(front).json()["speculation"]["version"] == expected
            )
        [replica] = front.http.get("/drafters").json()["replicas"]
        wait_until(lambda: total(metrics(front.port), "draftloop:swaps_total") == 4)
    assert (replica["drafter"], replica["version"]) == ("eagle3", first)
    assert replica["routes"] == {"default": {"champion": first, "challenger": None}}


def test_a_request_that_spans_a_swap_is_credited_to_no_version(
    config, route, checkpoint, upstream, proxy
):
    fake, (first, second) = upstream(), [register(route, checkpoint) for _ in range(2)]
    route.promote(first)
    fake.delay, body = 0.05, {"prompt": "across", "stream": True, "max_tokens": 4000}
    with proxy(fake, serve__capture=True) as front:
        with front.http.stream("POST", TEXT, json=body) as stream:
            route.promote(second)
            wait_until(lambda: front.status(None)["version"] == second)
            fake.delay = 0
            stream.read()
        ask(front, "after")
    credited = [(trace.drafter_version, trace.arm) for trace in stored(config)]
    assert credited == [(None, None), (second, "champion")]


def test_a_canary_gets_the_traffic_that_can_be_evidence(config, route, checkpoint, upstream, proxy):
    fakes, (first, second) = [upstream(), upstream()], [register(route, checkpoint) for _ in "ab"]
    route.promote(first)
    route.set_alias(CHALLENGER, second)
    route.set_trial(CANARY, Trial(second, first, time.time()))
    with proxy(*fakes, serve__capture=True) as front:
        [canary] = [fake for fake in fakes if version(fake) == second]
        for _ in range(10):
            ask(front, store=False)
        assert canary.seen == []
        for _ in range(30):
            ask(front)
    arms = Counter((trace.drafter_version, trace.arm) for trace in stored(config))
    assert arms == {
        (second, "challenger"): (tried := len(canary.seen)),
        (first, "champion"): 30 - tried,
    }


@pytest.mark.parametrize("listed", [[3, 0, 1], None])
def test_a_trace_has_every_step_even_if_the_server_counts_only_those_with_drafts(listed):
    counts = {"num_spec_steps": 3, "num_draft_tokens": 9, "num_accepted_draft_tokens": 4}
    reply = {
        "choices": [{"token_ids": [2] * 10, "prompt_token_ids": [1], "finish_reason": "stop"}],
        "usage": {"completion_tokens": 10},
        "metrics": {"speculative_decoding": counts | {"per_step_accepted": listed}},
    }
    exchange = Exchange({}, False, Origin(), DIALECTS["vllm"], True, lambda: ("eagle3", 1))
    assert json.loads(exchange.whole(json.dumps(reply).encode()))["speculation"]["steps"] == 5
    [answer] = exchange.answers()
    assert (answer.accepted, answer.averaged) == ([*(listed or [1, 1, 2]), 0, 0], not listed)


@pytest.mark.parametrize("event", [b": ping", b"data: {", b"data: []", b'data: {"choices": [1]}'])
def test_an_event_that_cannot_be_read_is_passed_on_as_it_is(event):
    exchange = Exchange({}, False, Origin(), DIALECTS["vllm"], True, lambda: ("eagle3", 1))
    assert exchange.event(event) == event
