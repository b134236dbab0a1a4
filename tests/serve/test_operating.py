"""Keys, the queue, metrics and logs, on a real server but without Ray."""

import gc
import logging
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle

import openai
import pytest
import torch

from draftloop.config import ApiKey
from draftloop.data.traffic import Selection, forget, user_key
from draftloop.errors import UserError
from draftloop.serve.access import VARIABLE, with_all_keys
from draftloop.serve.metrics import added_up
from tests.processes import call, wait_until
from tests.serve.running import metrics, running, total
from tests.stores import DAMAGE, damaged, register


def served(config, **settings):
    engine = replace(config.engine, budget=5, max_requests=2)
    return running(replace(config, engine=engine, serve=replace(config.serve, **settings)))


def complete(server, prompt="the owl", **options):
    options = {"temperature": 0, "max_tokens": 40} | options
    return server.client.completions.create(model=server.name, prompt=prompt, **options)


def test_a_list_of_prompts_gives_what_each_gives_alone(roomy):
    prompts, options = (
        ["red cat", "a dog"],
        {"n": 2, "temperature": 1, "seed": 1, "echo": True, "logprobs": 1},
    )
    alone = [complete(roomy, prompt, **options) for prompt in prompts]
    together = complete(roomy, prompts, **options)
    expected = [(x.text, x.logprobs) for answer in alone for x in answer.choices]
    assert [(x.text, x.logprobs) for x in together.choices] == expected
    assert [x.index for x in together.choices] == [0, 1, 2, 3]
    assert together.usage.total_tokens == sum(x.usage.total_tokens for x in alone)
    tokens = [call(roomy.port, "/tokenize", {"prompt": text})[1]["tokens"] for text in prompts]
    assert complete(roomy, tokens, **options).choices == together.choices
    assert call(roomy.port, "/detokenize", {"tokens": [*tokens[0], 256]})[1] == {
        "prompt": "red cat<end>"
    }


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/completions", {"prompt": []}, "prompt"),
        ("/v1/completions", {"prompt": ["a", 1]}, "prompt"),
        ("/v1/completions", {"prompt": ["a"] * 257}, "prompt"),
        ("/v1/completions", {"prompt": ["a"] * 5, "n": 128}, "prompt"),
        ("/v1/completions", {"prompt": "a", "tools": [{}]}, "tools"),
        (
            "/v1/completions",
            {"prompt": "a", "return_tokens_as_token_ids": True},
            "return_tokens_as_token_ids",
        ),
        ("/v1/chat/completions", {"messages": [{"role": "user", "function_call": {}}]}, "messages"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "add_generation_prompt": False}, "add_generation_prompt"),
        ("/detokenize", {"tokens": [259]}, "tokens"),
    ],
)
def test_bad_prompts_are_refused_by_field(roomy, path, body, field):
    status, reply = call(roomy.port, path, body)
    assert (status, reply["error"]["param"]) == (400, field)


def test_keys_come_from_the_variable_and_a_file_and_no_error_quotes_one(
    config, tmp_path, monkeypatch
):
    file = tmp_path / "keys"
    config = replace(
        config, serve=replace(config.serve, keys=[ApiKey(key="a")], keys_file=str(file))
    )
    monkeypatch.setenv(VARIABLE, "b\n")
    file.write_text("\ufeff# ours\r\nc\r\n\r\nd team\r\n")
    keys = with_all_keys(config.serve).keys
    assert [(x.key, x.route) for x in keys] == [
        ("a", None),
        ("b", None),
        ("c", None),
        ("d", "team"),
    ]
    for text, cause in ("", "holds no key"), ("secret Secret", "line 1"):
        file.write_text(text)
        with pytest.raises(UserError, match=cause) as refusal:
            with_all_keys(config.serve)
        assert "ecret" not in str(refusal.value)


def test_with_keys_only_health_is_open_and_a_routes_key_sees_no_other_routes_metrics(config):
    with served(config, keys=[ApiKey(key="-"), ApiKey(key="theirs", route="team")]) as server:
        for path in "/metrics", "/drafters", "/v1/models", "/v1/models/x", "/docs":
            assert call(server.port, path)[0] == 401
        for path in (
            "/tokenize",
            "/detokenize",
            "/v1/completions",
            "/v1/chat/completions",
            "/drafters",
        ):
            assert call(server.port, path, {})[0] == 401
        assert call(server.port, "/health")[0] == 200
        complete(server)
        complete(server, extra_headers={"Authorization": "Bearer theirs"})
        routes = [
            {x.labels["route"] for x in metrics(server.port, key) if "route" in x.labels}
            for key in ("-", "theirs")
        ]
    assert routes == [{"default", "team"}, {"team"}]


def test_a_routes_key_sees_no_other_routes_drafters(config, route, checkpoint):
    other = route.sibling("other")
    other.promote(register(other, checkpoint))
    with served(config, keys=[ApiKey(key="-"), ApiKey(key="theirs", route="team")]) as server:
        ours, theirs = (
            server.client.with_options(api_key=key).get(
                f"http://127.0.0.1:{server.port}/drafters", cast_to=object
            )
            for key in ("-", "theirs")
        )
    assert "other" in str(ours)
    assert "other" not in str(theirs)


def test_a_full_queue_refuses_at_once_and_empties_when_clients_hang_up(config, monkeypatch):
    with served(config, max_queue=1) as server:
        step = server.engine.step
        monkeypatch.setattr(server.engine, "step", lambda: time.sleep(0.1) or step())
        long = {"stream": True, "max_tokens": 240, "extra_body": {"ignore_eos": True}}
        streams = [complete(server, **long) for _ in range(3)]
        with pytest.raises(openai.RateLimitError) as refusal:
            complete(server)
        assert refusal.value.response.headers["Retry-After"] == "1"
        wait_until(lambda: total(metrics(server.port), "vllm:num_requests_waiting") == 1)
        for stream in streams:
            stream.close()
        wait_until(lambda: total(metrics(server.port), "draftloop:cancelled_requests_total") == 3)
        assert len(complete(server, n=5, max_tokens=1).choices) == 5


def test_23_a_stuck_engine_fails_its_waiters_and_its_health_check(config, monkeypatch):
    stuck = threading.Event()
    with served(config, stall_seconds=0.5) as server:
        monkeypatch.setattr(server.engine, "step", lambda: stuck.wait() and [])
        with pytest.raises(openai.InternalServerError, match="stuck"):
            complete(server)
        assert call(server.port, "/health")[0] == call(server.port, "/v1/completions", {})[0] == 503
    stuck.set()


def test_18_acceptance_follows_each_swap_and_the_metrics_say_so(config, route, checkpoint, useless):
    for folder in useless, checkpoint, useless:
        register(route, folder)
    with served(config) as server:
        answers = []
        for version in 1, 2, 3:
            route.promote(version)
            server.watcher.poll()
            answers.append(complete(server, extra_body={"ignore_eos": True}))
        samples = metrics(server.port)
    assert len({answer.choices[0].text for answer in answers}) == 1
    first, good, last = accepted = [answer.speculation["accepted"] for answer in answers]
    assert good > 10 > 3 >= first == last
    assert [total(samples, "draftloop:accepted_tokens_total", version=v) for v in "123"] == accepted
    assert total(samples, "vllm:spec_decode_num_accepted_tokens_total") == sum(accepted)
    assert total(samples, "vllm:spec_decode_num_accepted_tokens_per_pos_total") == sum(accepted)
    assert total(samples, "vllm:generation_tokens_total") == 120
    for name in "draftloop:swaps_total", "vllm:time_to_first_token_seconds_count":
        assert total(samples, name) == 3


def test_a_full_device_refuses_a_swap_or_fails_a_request_and_the_replica_lives(
    config, route, checkpoint, monkeypatch
):
    def full(*_):
        raise torch.OutOfMemoryError

    route.promote(register(route, checkpoint))
    with served(config, poll_seconds=600) as server:
        expected = complete(server).choices[0].text
        route.promote(register(route, checkpoint))
        with monkeypatch.context() as patch:
            patch.setattr(type(server.engine.target.kernels), "pack", full)
            patch.setattr(server.engine.launcher.runner, "run", full)
            server.watcher.poll()
            [status] = call(server.port, "/drafters")[1]["replicas"]
            assert status["version"] == 1 and "no memory for version 2" in status["error"]
            with pytest.raises(openai.InternalServerError, match="ran out of memory"):
                complete(server)
        server.watcher.poll()
        assert server.watcher.champion().version == 2 and call(server.port, "/health")[0] == 200
        assert complete(server).choices[0].text == expected


def test_drafters_says_when_a_failed_kernel_has_cost_exactness(config, monkeypatch):
    def exactness():
        with served(config) as server:
            [status] = call(server.port, "/drafters")[1]["replicas"]
        return status["exact"], status["inexact_because"]

    assert exactness() == (True, None)
    monkeypatch.setattr("draftloop.kernels.choose.compare", lambda *_: 1 / 0)
    assert exactness() == (False, "the tuned kernels are off: division by zero")


def test_19_fifty_swaps_under_streams_refuse_bad_versions_and_free_old_ones(
    config, route, checkpoint, useless, tmp_path
):
    bad = [damaged(checkpoint, tmp_path, fault) for fault in DAMAGE]
    versions = [register(route, folder) for folder in (checkpoint, useless, *bad)]
    texts, alive, done = [], weakref.WeakSet(), threading.Event()

    def traffic():
        while not done.wait(0.5):
            texts.append("".join(x.choices[0].text for x in complete(server, stream=True)))

    with served(config, poll_seconds=600) as server, ThreadPoolExecutor() as pool:
        expected, clients = complete(server).choices[0].text, [pool.submit(traffic) for _ in "ab"]
        try:
            for swap, version in zip(range(50), cycle(versions[2:]), strict=False):
                for promoted in (swap % 2 + 1, version)[: 1 + (swap % 5 == 0)]:
                    route.promote(promoted)
                    server.watcher.poll()
                    assert server.watcher.champion().version == swap % 2 + 1
                    assert bool(server.watcher.error) == (promoted > 2)
                alive.add(server.watcher.champion())
        finally:
            done.set()
        assert [client.result() for client in clients] == [None, None]
        wait_until(lambda: gc.collect() is not None and len(alive) == 1)
    assert set(texts) == {expected}


def test_20_requests_are_answered_while_a_version_is_loading(
    config, route, checkpoint, monkeypatch
):
    with served(config, poll_seconds=0.05) as server:
        loading, go_on, load = threading.Event(), threading.Event(), server.watcher._load
        monkeypatch.setattr(
            server.watcher, "_load", lambda *a: (loading.set(), go_on.wait(), load(*a))[2]
        )
        route.promote(register(route, checkpoint))
        assert loading.wait(30)
        assert complete(server).speculation["version"] is None
        go_on.set()
        wait_until(lambda: complete(server).speculation["version"] == 1)


def test_a_retired_replicas_counts_stay_and_its_gauges_go():
    def replica(count, load):
        gauges = ("vllm:kv_cache_usage_perc", "running")
        return [
            ["n", "", "counter", [("n_total", {}, count)]],
            *([x, "", "gauge", [(x, {}, load)]] for x in gauges),
        ]

    sums = added_up([replica(1, 0.5), replica(2, 1.0)], [replica(4, 1.0)])
    assert [samples[0][2] for *_, samples in sums] == [7, 0.75, 1.5]


def test_made_up_routes_cannot_grow_the_metrics_without_bound(roomy):
    for number in range(70):
        complete(roomy, max_tokens=1, extra_headers={"X-Draftloop-Route": f"r{number}"})
    assert len({x.labels.get("route") for x in metrics(roomy.port)} - {None}) == 65


def test_the_log_has_each_requests_id_and_none_of_its_text(roomy, caplog):
    with caplog.at_level(logging.INFO, "draftloop.requests"):
        complete(roomy, "a secret", extra_headers={"X-Request-Id": 'id-7 "x"'})
        call(roomy.port, "/v1/completions", {"prompt": "a secret", "a\nb": [[1]], "n": "secret"})
    assert "request=id-7__x_ route=default" in caplog.text
    assert "status=400 field=n" in caplog.text
    assert "secret" not in caplog.text


def test_store_false_and_forget_reach_what_a_drafter_remembers(config):
    def steps(**options):
        return complete(server, extra_body={"ignore_eos": True} | options).speculation["steps"]

    with served(replace(config, drafter="suffix"), poll_seconds=0.05) as server:
        cold = steps(store=False)
        assert steps(user="ann") == cold > steps(store=False)
        forget(config.home, Selection(0, time.time(), user_key("ann")))
        wait_until(lambda: steps(store=False) == cold)


def test_a_hybrid_follows_the_champion_and_keeps_its_memory(config, route, useless):
    with served(replace(config, drafter="champion+suffix:max_tokens=999")) as server:
        cold = complete(server).speculation
        route.promote(register(route, useless))
        server.watcher.poll()
        warm = complete(server).speculation
    assert (cold["drafter"], warm["drafter"], warm["version"]) == (
        "lookup+suffix",
        "eagle3+suffix",
        1,
    )
    assert warm["steps"] < cold["steps"] / 2
