import errno
import json
import time
from collections import Counter
from copy import copy
from dataclasses import replace

import openai
import pytest
import torch

from draftloop.backends.native import answer_of
from draftloop.config import ApiKey, CaptureConfig
from draftloop.data import traffic
from draftloop.data.recorder import reread
from draftloop.data.samples import Samples
from draftloop.data.traces import Trace, read_traces
from draftloop.data.traffic import Selection, Traffic, user_key
from draftloop.drafters.base import Origin
from draftloop.drafters.kinds import kind_named
from draftloop.engine.engine import Engine
from draftloop.serve import capture
from draftloop.serve.capture import Capture, Offer
from draftloop.serve.eraser import Eraser
from draftloop.serve.registry_watcher import KnownRoutes
from tests import live, tiny
from tests.data.sweeps import sweep, trim
from tests.processes import call, wait_until
from tests.serve.running import running
from tests.stores import register


def capturing(config, keys=(), **settings):
    serve = replace(config.serve, capture=True, keys=list(keys))
    return running(
        replace(config, serve=serve, capture=CaptureConfig(**{"flush_seconds": 0.1} | settings))
    )


def stored(config):
    return [
        trace for file in config.home.glob("traffic/*/*.parquet") for trace in read_traces(file)
    ]


def ask(server, text="a cat", route=None, **options):
    headers = {"X-Draftloop-Route": route} if route else {}
    return live.ask(server.client, server.name, text, extra_headers=headers, **options)


def test_nothing_is_stored_unless_capture_is_on_and_the_request_allows_it(config):
    with running(config) as server:
        ask(server)
    with capturing(config) as server:
        ask(server, store=False)
    assert not list(config.home.glob("traffic/*/*"))


def test_a_trace_holds_the_request_and_its_sample_needs_no_second_pass(config, target):
    with capturing(config, flush_seconds=1000) as server:  # closing writes it
        reply = ask(server, user="ann", n=3)
    [trace], [file] = stored(config), config.home.glob("traffic/*/*.safetensors")
    assert (
        target.source.decode(trace.text[trace.prompt_length :]) == reply.choices[0].message.content
    )
    assert (trace.user, trace.arm, trace.route) == (user_key("ann"), "champion", "default")
    assert len(trace.accepted) == reply.speculation["steps"] / 3 < trace.passes
    handed = Samples([(file, 0)])[0]
    [rebuilt] = reread(
        Engine(target, config.engine), [(trace.text, trace.prompt_length)], (2, 3, 4)
    )
    assert torch.equal(handed.taps, rebuilt.taps) and torch.equal(handed.hidden, rebuilt.hidden)


def test_the_rate_samples_requests(config):
    with capturing(config, rate=0.5, lessons_gib=0) as server:
        live.crowd(server.client, server.name, 60, seed=0)
    assert 10 < len(stored(config)) < 50
    assert not list(config.home.glob("traffic/*/*.safetensors"))


def test_a_full_disk_is_logged_once_disturbs_no_request_and_loses_no_trace(config, target, caplog):
    def full(path, *_):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    with capturing(config) as server:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(traffic, "write_traces", full)
            ask(server, "a secret")
            wait_until(lambda: server.capture.fault_log.faults)
            ask(server)
            time.sleep(0.6)
        wait_until(lambda: len(stored(config)) == 2)
    assert caplog.text.count("No space left") == 1
    assert not live.leaks(caplog.text.encode(), target, "a secret")


def test_each_route_has_its_own_traces_prefixes_and_champion(config, route, checkpoint):
    sql, text = route.sibling("sql"), " ".join(tiny.sentences(4))
    route.promote(register(route, checkpoint))
    sql.promote([register(sql, checkpoint) for _ in range(2)][-1])
    with capturing(config) as server:
        replies = [ask(server, text, name) for name in (None, "sql", "new", "sql")]
        with pytest.raises(openai.BadRequestError, match="X-Draftloop-Route"):
            ask(server, route="../up")
    assert [reply.speculation["version"] for reply in replies] == [1, 2, 1, 2]
    assert [r.usage.prompt_tokens_details.cached_tokens > 0 for r in replies] == [False] * 3 + [
        True
    ]
    for name, count in ("default", 1), ("sql", 2), ("new", 1):
        entries = Traffic(config.home, route.sibling(name).name).entries(server.source.fingerprint)
        assert len(entries) == count


def test_a_key_picks_the_route_and_a_header_cannot_change_it(config):
    with capturing(config, [ApiKey(key="other"), ApiKey(key="-", route="team")]) as server:
        ask(server, route="default")
        with pytest.raises(openai.AuthenticationError):
            live.ask(server.client.with_options(api_key="wrong"), server.name, "a")
        statuses = [call(server.port, path)[0] for path in ("/health", "/drafters", "/v1/models")]
    assert statuses == [200, 401, 401]
    assert [trace.route for trace in stored(config)] == ["team"]


def test_what_a_replica_has_yet_to_write_is_forgotten_too(config):
    with capturing(config, flush_seconds=1000) as server:
        for user in ("ann", "bob"):
            ask(server, user=user)
        traffic.forget(config.home, Selection(0, time.time(), user_key("ann")))
        ask(server, "since then", user="ann")
    assert [trace.user for trace in stored(config)] == [user_key("bob"), user_key("ann")]
    assert stored(config)[1].prompt_length > stored(config)[0].prompt_length


def test_no_option_that_can_spell_text_is_stored(config):
    with capturing(replace(config, engine=replace(config.engine, budget=4))) as server:
        ask(server, stop=["a secret"], logit_bias={"7": 1}, seed=3, safety_identifier="bob")
    [trace] = stored(config)
    assert all(isinstance(value, int | float) for value in json.loads(trace.sampling).values())
    assert json.loads(trace.sampling)["seed"] == 3
    assert 0 < trace.drafted_steps <= len(trace.accepted)
    assert trace.concurrency == 1
    assert traffic.forget(config.home, Selection(0, time.time(), user_key("bob"))) == {trace.id}


class Feeder:
    """Offers one finished request to a `Capture`, again and again, under any route."""

    def __init__(self, config, target, known=("default",)):
        self.engine, self.dropped = Engine(target, config.engine), []
        [self.request] = self.engine.run([self.engine.request([1, 2, 3], tiny.greedy(3), None)])
        config = replace(config, capture=CaptureConfig(flush_seconds=1000))
        self.capture = Capture(
            config.locations,
            config.capture,
            target.source,
            self.dropped.append,
            known,
        )

    def offer(self, *routes):
        for route in routes:
            request = copy(self.request)
            request.origin = Origin(route, created=time.time())
            self.capture.offer(Offer(answer_of(request), None))
        return self


def counts(config):
    return Counter(trace.route for trace in stored(config))


def junk(start, stop):
    return [f"junk{number}" for number in range(start, stop)]


def test_made_up_routes_displace_neither_known_routes_nor_busy_ones(config, target, monkeypatch):
    monkeypatch.setattr(capture, "MOST_ROUTES", 8)
    Feeder(config, target, ["team"]).offer("team", *["busy"] * 20, *junk(0, 30)).capture.close()
    for start in (100, 200):  # other servers, which do not know `team`
        Feeder(config, target).offer(*junk(start, start + 30), "default").capture.close()
    Feeder(config, target).offer(*junk(300, 330), *["new"] * 5).capture.close()
    found = counts(config)
    assert [found[route] for route in ("team", "default", "busy", "new")] == [1, 2, 20, 5]
    assert len(Traffic.all(config.home)) == 8 + 2


def test_made_up_routes_cannot_fill_the_queues(config, target, monkeypatch):
    monkeypatch.setattr(capture, "_MOST_TRACES", 20)
    feeder = Feeder(config, target)
    for _ in range(3):
        feeder.offer(*junk(0, 40))
        wait_until(feeder.capture._inbox.empty)
    feeder.offer(*junk(0, 40), *["default"] * 10).capture.close()
    assert counts(config)["default"] == 10
    assert sum(feeder.dropped) == 160 - 10


def test_a_route_with_a_champion_or_a_key_is_known(config, route, checkpoint):
    sql = route.sibling("sql")
    sql.promote(register(sql, checkpoint))
    known = KnownRoutes(config.serve, config.drafter, route.sibling("own"))
    wait_until(lambda: "sql" in known)
    known.close()
    keyed = replace(config, serve=replace(config.serve, keys=[ApiKey(key="-", route="team")]))
    assert set(known) == {"default", "own", "sql"}
    assert "team" in KnownRoutes(keyed.serve, keyed.drafter, route)


@pytest.mark.parametrize("kind", ["suffix", "recycle"])
def test_made_up_routes_cannot_push_a_known_one_out_of_memory(target, kind):
    drafter = kind_named(kind)(target)
    for origin in Origin("team", known_route=True), *map(Origin, junk(0, 100)):
        drafter.remember(origin, [1, 2, 3], drafter.new_state(origin))
    assert set(drafter.remembered.routes) == {"team", *junk(36, 100)}


def test_a_replica_erases_what_is_forgotten_or_old_even_with_no_traces(config):
    now, ann = time.time(), user_key("ann")
    held = {
        "old": Origin(created=now - 3600),
        "ann": Origin(created=now, safety_identifier=ann),
        "sql": Origin("sql", created=now - 2),
        "bob": Origin(created=now, user=user_key("bob")),
    }

    def erase(selected):
        for name in [name for name, origin in held.items() if selected(origin)]:
            del held[name]

    for selection in (
        Selection(0, now - 2 * 86400, route="other"),
        Selection(0, now, ann),
        Selection(0, now, route="sql"),
        Selection(0, now, model="another"),
    ):
        traffic.forget(config.home, selection)
    assert len(traffic.forgotten(config.home)) == 4  # a replica may not have seen the first yet
    brief = CaptureConfig(retention_days=60 / 86400)
    eraser = Eraser(config.locations, brief, config.target, 0.02, erase)
    wait_until(lambda: set(held) == {"bob"})
    eraser.close()


def test_a_server_that_captures_nothing_applies_retention_to_every_model(config):
    for name in ("acme--older.default", "acme--older.sql"):
        Traffic(config.home, name).add("f", [Trace([1], 1, "{}", "", created=1e9)], [], ())
    with running(config):
        wait_until(lambda: not Traffic.all(config.home))


def test_a_servers_longer_retention_binds_commands_with_default_settings(config, monkeypatch):
    with capturing(config, retention_days=30) as server:
        ask(server)
    now = time.time()
    for days, left in (29, 1), (31, 0):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
        sweep(config)
        assert len(stored(config)) == left


def test_old_traces_go_by_time_and_by_size(tmp_path, samples):
    store, now = Traffic(tmp_path, "model.default"), time.time()
    for days in (9, 3, 2, 1):
        trace = Trace([1, 2, 3], 1, "{}", "default", None, [0], now - days * 86400, str(days))
        store.add("f", [trace], samples[:1], (2, 3, 4))
    trim(store, CaptureConfig())
    assert [entry.id for entry in store.entries("f")] == ["3", "2", "1"]
    trim(store, CaptureConfig(traces_gib=2.5 * store.entries("f")[0].file.stat().st_size / 2**30))
    assert [entry.id for entry in store.entries("f")] == ["2", "1"]
    assert len(list(store.folder.glob("*.safetensors"))) == 2
