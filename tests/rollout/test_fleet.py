"""Fake servers follow a real registry, through their faults and its own."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

from draftloop.backends.upstream import NoDrafter, WrongShape
from draftloop.config import LearnConfig
from draftloop.errors import UserError
from draftloop.pipelines import learner
from draftloop.registry.slots import parse_slot, recorded_slot
from draftloop.registry.standing import CANARY, CHALLENGER, Trial
from draftloop.rollout import assignment, promotion
from draftloop.rollout import fleet as fleets
from draftloop.rollout import meter as meters
from draftloop.rollout.fleet import Fleet
from draftloop.rollout.upstreams import UpstreamRollout
from tests.exports import altered
from tests.fake_upstream import FakeUpstream
from tests.processes import wait_until
from tests.rollout.servers import (
    ByVersion,
    add_version,
    ask,
    version_in,
    with_upstreams,
    write_starter,
)
from tests.stores import register

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture
def starter(config, tmp_path):
    return write_starter(config, tmp_path / "starter")


@pytest.fixture
def held():
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def server(config, starter, held):
    return held(FakeUpstream(config.target, starter))


@pytest.fixture
def fleet(config, server, held):
    fleet = held(Fleet.of_upstreams(with_upstreams(config, server)))
    fleet.check()
    return fleet


@pytest.fixture
def new_version(route, target, samples, tmp_path):
    def new_version(**facts):
        return add_version(route, target, samples, tmp_path / f"v{len(route.all_facts())}", **facts)

    return new_version


def start_canary(route, version, since):
    route.set_alias(CHALLENGER, version)
    route.set_trial(CANARY, Trial(version, route.champion(), since))


def test_a_server_follows_the_champion_through_a_restart_a_failed_swap_and_an_outage(
    fleet, server, route, new_version, monkeypatch
):
    monkeypatch.setattr(fleets, "_FIRST_PAUSE", 0)
    fleet.sync()
    blank = fleet.held(server.url)
    assert (blank.version, blank.arm, server.swaps) == (None, "champion", [])

    route.promote(new_version())
    before = fleet.still_held(blank)
    fleet.sync()
    after = fleet.still_held(blank)
    fleet.sync()
    assert (before.result(), after.result(), len(server.swaps)) == (True, False, 1)
    assert (fleet.held(server.url).version, fleet.held(server.url).arm) == (1, "champion")

    server.stop()
    fleet.sync()
    assert fleet.held(server.url) is None and "does not answer" in fleet.error
    server.start()
    server.failing_swaps = True
    fleet.sync()
    assert fleet.held(server.url).arm is None and "did not load" in fleet.error
    server.failing_swaps = False
    fleet.sync()
    assert (version_in(server.label), fleet.error) == (1, None)

    with monkeypatch.context() as outage:
        outage.setattr(type(route), "standing", Mock(side_effect=ConnectionError("MLflow is away")))
        fleet.sync()
    assert (version_in(server.label), len(server.swaps)) == (1, 2)
    assert fleet.error == "MLflow is away"


def test_many_processes_make_each_swap_once_and_a_down_server_holds_none_up(
    config, starter, server, held, route, new_version
):
    others = [held(FakeUpstream(config.target, starter)) for _ in range(2)]
    own = with_upstreams(config, server, *others)
    rivals = [held(Fleet.of_upstreams(own)) for _ in range(3)]
    others[1].stop()
    rivals[0].check()
    route.promote(new_version())
    with ThreadPoolExecutor() as threads:
        list(threads.map(Fleet.sync, rivals))
    assert [len(x.swaps) for x in (server, *others)] == [1, 1, 0]

    others[1].start()
    start_canary(route, new_version(), since=2e9)
    for rival in rivals:
        rival.sync()
    assert sorted(version_in(x.label) for x in (server, *others)) == [1, 1, 2]
    arms = sorted(rivals[2].held(url).arm for url in own.backend.upstreams)
    assert arms == ["challenger", "champion", "champion"]


def test_promote_and_rollback_reach_the_servers_and_end_at_a_blank_drafter(
    config, fleet, server, route, new_version
):
    own = with_upstreams(config, server)
    for version in (new_version(), new_version()):
        promotion.promote(own, version, pin=False)
    assert promotion.rollback(own).version == 1
    assert promotion.rollback(own) is None and route.champion() is None
    assert list(map(version_in, server.swaps)) == [1, 2, 1, None]
    assert server.totals["cache_resets"] == 3  # neither version was trained from the other
    server.stop()
    with pytest.raises(UserError, match=r"The registry has changed, but .* does not answer"):
        promotion.promote(own, 2, pin=False)


def test_promote_fails_if_another_process_keeps_it_from_swapping(
    config, fleet, server, new_version, monkeypatch
):
    monkeypatch.setattr(fleets, "SLOW_SECONDS", 0.1)
    version = new_version()
    with fleet._swap_lock(0), pytest.raises(UserError, match=r"not every server .*swap\.lock"):
        promotion.promote(with_upstreams(config, server), version, pin=False)
    assert server.swaps == []


def test_closing_answers_what_waits_on_a_look_that_hangs(fleet, server, monkeypatch):
    """A proxy holds each trace back until then."""
    fleet.sync()
    own, began, released = fleet.servers[server.url], threading.Event(), threading.Event()
    answer, slot = fleet.still_held(fleet.held(server.url)), own.slot
    monkeypatch.setattr(own, "_drafter", lambda: began.set() or (released.wait(10) and slot))
    with ThreadPoolExecutor(1) as pool:
        look = pool.submit(own.look)
        assert began.wait(10)
        fleet.close()
        assert answer.result(timeout=0) is False
        released.set()
        assert look.result() == slot


def test_a_route_with_no_champion_gives_its_servers_that_of_default(
    config, fleet, starter, route, new_version, held
):
    route.promote(new_version())
    server = held(FakeUpstream(config.target, starter))
    own = held(Fleet.of_upstreams(replace(with_upstreams(config, server), route="sql")))
    own.sync()
    assert (own.held(server.url).version, own.held(server.url).arm) == (1, "champion")


def test_a_champion_of_another_shape_is_named_and_the_old_drafter_stays(
    config, fleet, server, route, new_version, checkpoint
):
    route.promote(new_version())
    fleet.sync()
    native = register(route, checkpoint)
    remedy = r"Version 2 .* vocabulary size is .* export 2 DIR --target .* --route default`"
    with pytest.raises(UserError, match=remedy):
        promotion.promote(config, native, pin=False)
    route.promote(native)  # as MLflow's UI can
    fleet.sync()
    assert "Version 2" in fleet.error and list(map(version_in, server.swaps)) == [1]


def test_the_users_own_drafter_is_not_replaced_by_a_challenger(
    config, fleet, route, starter, new_version, held, tmp_path
):
    start_canary(route, new_version(), since=2e9)
    theirs = altered(starter, tmp_path / "theirs", draftloop_starter=False)
    server = held(FakeUpstream(config.target, theirs))
    held(Fleet.of_upstreams(with_upstreams(config, server))).sync()
    assert server.swaps == [] and not recorded_slot(route).starter


def test_a_server_with_no_drafter_or_another_chain_is_named_with_the_remedy(
    config, starter, server, held
):
    for other, error, words in (
        (FakeUpstream(config.target), NoDrafter, "draftloop export starter DIR --target"),
        (FakeUpstream(config.target, starter, draft_tokens=5), WrongShape, "same export and chain"),
    ):
        with pytest.raises(error, match=words):
            held(Fleet.of_upstreams(with_upstreams(config, server, held(other)))).check()


def test_sglang_keeps_its_draft_vocabulary(config, route, new_version, held, tmp_path):
    starter = write_starter(config, tmp_path / "starter", format_name="sglang")
    server = held(FakeUpstream(config.target, starter, engine="sglang"))
    held(Fleet.of_upstreams(own := with_upstreams(config, server))).check()
    promotion.promote(own, new_version(), pin=False)
    promotion.rollback(own)
    assert list(map(version_in, server.swaps)) == [1, None]


def test_an_interval_with_a_swap_or_a_restart_in_it_is_no_evidence(
    fleet, server, route, new_version
):
    def read():  # by a new meter each time, as from cron
        ask(server, [[97]], tokens=13)
        meter = meters.Meter(route, fleet.servers.values(), 0)
        return [(x.arm, x.tokens / x.steps, x.requests) for x in meter.read(route.standing())]

    server.accepts = ByVersion({None: 0, 1: 2})
    start_canary(route, new_version(), since=0)
    assert read() == []
    assert read() == (evidence := [("champion", 1, 1)])
    for version in (1, None):  # there and back again
        fleet.sync(lambda _, version=version: [version])
    assert read() == evidence
    server.restart()
    assert read() == evidence
    fleet.sync(lambda _: [1])
    assert read() == evidence
    assert read() == [*evidence, ("challenger", 3, 1)]


def test_a_trial_that_a_stopped_proxy_began_goes_on_by_the_metrics(
    fleet, server, route, new_version
):
    start_canary(route, new_version(), since=0)
    fleet.sync(lambda _: [1])
    rollout = UpstreamRollout(fleet, 0)
    recent, stale = ([Mock(arm=CHALLENGER, created=time.time() - age)] for age in (60, 7200))
    assert rollout.evidence(recent) == recent
    assert rollout.evidence(stale) == stale  # nothing shows yet that the traffic passes it by
    ask(server, [[97]], tokens=13)
    assert [(x.arm, x.requests) for x in rollout.evidence(stale)] == [(CHALLENGER, 1)]


def test_a_command_that_waits_sees_a_canary_and_its_watch_through_by_turns(
    config, fleet, server, route, new_version, monkeypatch
):
    route.promote(new_version())
    route.set_alias(CHALLENGER, new_version(parent=1))
    server.accepts, polls = ByVersion({1: 1, 2: 2}), []

    def sleep(_):  # a third of a turn passes
        polls.append(ask(server, [[97]] * 2, tokens=13))

    def assign(standing, servers, _, *settings):
        began = standing.trial_since if standing.canary or standing.watch else 0
        return assignment.assign(standing, servers, began + 20 * len(polls), *settings)

    monkeypatch.setattr(learner, "time", Mock(wraps=time, sleep=sleep))
    monkeypatch.setattr(fleets, "assign", assign)
    shares = {"canary_share": 0.5, "watch_share": 0.4, "canary_requests": 6}
    learn = LearnConfig(wait_seconds=300, poll_seconds=1e-4, **shares)
    assert learner.retrain(replace(with_upstreams(config, server), learn=learn)).error is None
    assert route.facts(2)["rollout"].startswith("kept: its live speed is 1.500")
    assert version_in(server.label) == 2
    assert server.totals["cache_resets"] == 1  # a child can use its parent's cached KV


def test_slots_and_intervals_of_format_1():
    slot = parse_slot(text := (FIXTURES / "slot-1.json").read_text())
    assert (slot.method, slot.taps, slot.tensors["fc.weight"]) == ("eagle3", (2, 3, 4), (32, 96))
    assert slot.starter and replace(slot, config={}).starter is False
    with pytest.raises(UserError, match="format 2"):
        parse_slot(json.dumps(json.loads(text) | {"format": 2}))
    readings, [interval] = meters.parse((FIXTURES / "intervals-1.json").read_text())
    assert (readings["http://vllm:8000"].counters.drafts, interval.tokens) == (400, 900)


def test_the_periodic_command_restores_a_restarted_server_while_it_retrains(
    config, fleet, server, route, new_version, monkeypatch
):
    def report(_):
        server.restart()
        wait_until(lambda: version_in(server.label) == 1)
        raise KeyboardInterrupt

    route.promote(new_version())
    monkeypatch.setattr(learner, "Sweeper", Mock())
    learn = LearnConfig(every_seconds=1, poll_seconds=0.05)
    with pytest.raises(KeyboardInterrupt):
        learner.retrain_every(replace(with_upstreams(config, server), learn=learn), report)
    assert list(map(version_in, server.swaps)) == [1, 1]
