"""Which server holds which version, and what the policy makes of whole servers' evidence."""

from dataclasses import replace

import pytest

from draftloop.config import LearnConfig
from draftloop.registry.standing import Standing, Trial
from draftloop.rollout.assignment import arm_of, assign
from draftloop.rollout.policy import next_move
from draftloop.rollout.statistics import Interval

CONFIG = LearnConfig(canary_share=0.3)
CANARY = Standing(1, 2, canary=Trial(2, 1, 1000), on_servers=True)
WATCH = Standing(2, watch=Trial(2, 1, 1000), on_servers=True)


def turns(standing, servers, count):
    return [assign(standing, servers, 1030 + 60 * turn, 60, CONFIG) for turn in range(count)]


def test_a_single_server_takes_turns_and_the_trial_has_the_first():
    assert turns(CANARY, 1, 6) == [[2], [1], [1], [2], [1], [1]]
    assert turns(WATCH, 1, 11) == [[1], *[[2]] * 9, [1]]


@pytest.mark.parametrize(("servers", "on_trial"), [(2, 1), (3, 1), (10, 3)])
def test_several_servers_share_a_canary_and_each_gets_a_part_in_it(servers, on_trial):
    assigned = turns(CANARY, servers, 20)
    assert {versions.count(2) for versions in assigned} == {on_trial}
    assert assigned[0] == assigned[4] != assigned[5]
    assert all(2 in history for history in zip(*assigned, strict=True))


@pytest.mark.parametrize(
    "standing",
    [
        replace(CANARY, pinned=True),
        replace(CANARY, challenger=None),
        replace(CANARY, champion=2),
        replace(WATCH, champion=3),
        replace(WATCH, watch=Trial(2, None, 1000)),
    ],
)
def test_a_trial_that_an_operator_has_overtaken_or_that_has_no_rival_takes_no_server(standing):
    assert turns(standing, 2, 1) == [[standing.champion] * 2]


def test_a_version_that_is_in_no_trial_is_no_evidence():
    assert [arm_of(CANARY, x) for x in (1, 2, 3, None)] == ["champion", "challenger", None, None]
    assert [arm_of(WATCH, x) for x in (1, 2)] == ["previous", "champion"]


def intervals(arm, version, speed, start, count, requests=500):
    steps = [10000 + 100 * at for at in range(count)]
    return [
        Interval(start + at, arm, version, int(speed * own) + at, own, requests)
        for at, own in enumerate(steps)
    ]


@pytest.mark.parametrize(("speed", "action"), [(2.4, "promote"), (1.5, "drop")])
def test_three_intervals_of_each_arm_decide_a_canary_on_a_busy_server(speed, action):
    evidence = intervals("challenger", 2, speed, 1000, 12) + intervals("champion", 1, 2, 1060, 3)
    assert next_move(CANARY, evidence[:12], CONFIG) is None
    assert next_move(CANARY, evidence[:14], CONFIG) is None
    move = next_move(CANARY, evidence, CONFIG)
    assert move.action == action and "3 intervals" in move.reason


def test_busy_servers_get_time_to_take_a_challenger_but_not_for_ever():
    assert next_move(CANARY, intervals("champion", 1, 2, 1000, 60), CONFIG) is None
    late = next_move(CANARY, intervals("champion", 1, 2, 3000, 3), CONFIG)
    assert (late.action, late.reason) == ("drop", "the replicas did not serve it")


def test_intervals_roll_a_slower_champion_back():
    evidence = intervals("previous", 1, 2, 1000, 3) + intervals("champion", 2, 1.5, 1060, 3)
    assert next_move(WATCH, evidence, CONFIG).action == "roll back"
