"""The gate, the triggers and the rollout, as pure functions."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from draftloop.config import LearnConfig
from draftloop.data.traffic import Entry
from draftloop.engine.replay import Acceptance
from draftloop.pipelines.evaluation import Scores
from draftloop.pipelines.gate import Margins, gate
from draftloop.pipelines.training_set import choose_traces
from draftloop.registry.standing import Standing, Trial
from draftloop.rollout.policy import next_move
from draftloop.rollout.triggers import due, has_risen

CONFIG = LearnConfig()


def answers(noise, requests, speed):
    """A drafter's scores. Its luck on a request is its own, the request's difficulty is shared."""
    lucks = noise.lognormal(0, 0.1, len(requests))
    return [
        Acceptance(tokens, [0] * max(1, round(tokens / (speed * ease * luck))))
        for (tokens, ease), luck in zip(requests, lucks, strict=True)
    ]


def gated(noise, count, gain, older_gain=None, cost=0.1, config=CONFIG):
    recent, older = (
        [(int(noise.integers(8, 250)), noise.lognormal(0, 0.2)) for _ in range(n)]
        for n in (count, 32)
    )
    candidate = Scores(
        answers(noise, recent, 2.5 * gain), answers(noise, older, 2.5 * (older_gain or gain)), cost
    )
    rival = Scores(answers(noise, recent, 2.5), answers(noise, older, 2.5), 0.1)
    margins = Margins(config.least_answers, config.least_gain, config.most_forgetting)
    return gate(candidate, rival, margins)


def served(noise, start, speeds, shares, count):
    arms = noise.choice(list(speeds), count, p=shares)
    entries = []
    for at, arm in enumerate(arms, start):
        tokens = int(noise.integers(8, 250))
        passes = tokens / (speeds[arm] * noise.lognormal(0, 0.2))
        entries.append(
            Entry(
                str(at),
                Path("f"),
                0,
                at,
                0.5,
                tokens,
                1,
                passes,
                arm,
                2 if arm == "challenger" else 1,
            )
        )
    return entries


def trial(noise, standing, speeds, shares, config=CONFIG):
    """The first move, with a look after every ten requests."""
    entries = []
    while len(entries) < 2000 and not (move := next_move(standing, entries, config)):
        entries += served(noise, len(entries), speeds, shares, 10)
    return move and move.action


CANARY = Standing(champion=1, challenger=2, canary=Trial(2, 1, 0))
WATCH = Standing(champion=2, watch=Trial(2, 1, 0))


def canary(noise, gain, config=CONFIG):
    return trial(noise, CANARY, {"champion": 2, "challenger": 2 * gain}, [0.5, 0.5], config)


@pytest.mark.parametrize("count", [12, 48])
def test_a_candidate_no_better_than_the_champion_is_promoted_at_most_5_percent_of_the_time(count):
    def rate(gain, runs):
        return np.mean(
            [
                gated(noise, count, gain).passed and canary(noise, gain) == "promote"
                for _ in range(runs)
            ]
        )

    noise = np.random.default_rng(0)
    equal, better = rate(1.0, 1000), rate(1.2, 100)
    print(f"{count} answers: promoted {equal:.1%} if equal, {better:.0%} if 20% faster")
    assert equal <= 0.05
    assert better > 0.85


@pytest.mark.parametrize(
    ("arguments", "outcome", "words"),
    [
        ((11, 2.0), "waiting", "only 11"),
        ((48, 0.8, 1.2), "rejected", "recent"),
        ((48, 1.5, 0.85), "rejected", "forgets"),
        ((48, 1.1, 1.4, 0.4), "rejected", "recent"),  # it accepts more, and costs more than that
        ((4000, 1.01, 1.2), "rejected", "recent"),  # sure, but too little
        ((12, 1.0, 1.2), "waiting", "recent"),
    ],
)
def test_the_gate_says_why(arguments, outcome, words):
    decision = gated(np.random.default_rng(1), *arguments)
    assert (decision.outcome, words in decision.reason) == (outcome, True)


@pytest.mark.parametrize(("gain", "action"), [(0.8, "drop"), (1.1, "promote")])
def test_a_canary_follows_the_live_speed(gain, action):
    noise = np.random.default_rng(0)
    assert np.mean([canary(noise, gain) == action for _ in range(100)]) > 0.95


def test_a_few_percent_that_a_loaded_engine_spends_on_trying_it_do_not_drop_a_challenger():
    entries = served(np.random.default_rng(0), 0, {"champion": 1, "challenger": 1}, [0.7, 0.3], 120)
    passes = {"champion": 100, "challenger": 103.5}
    entries = [replace(entry, tokens=100, passes=passes[entry.arm]) for entry in entries]
    assert next_move(CANARY, entries, CONFIG).action == "promote"


@pytest.mark.parametrize(("gain", "action"), [(0.75, "roll back"), (1.0, "keep")])
def test_a_new_champion_is_watched(gain, action):
    noise, speeds = np.random.default_rng(0), {"champion": 2 * gain, "previous": 2}
    assert np.mean([trial(noise, WATCH, speeds, [0.9, 0.1]) == action for _ in range(100)]) > 0.9


def test_a_challenger_that_replicas_refuse_does_not_block_the_loop_for_ever():
    assert trial(np.random.default_rng(0), CANARY, {"champion": 2}, [1]) == "drop"


RESTING, DRAFTING = (0.03, 1.02, 0.01), (1.0, 2.0, 0.3)  # of steps: drafted, tokens, extra time
ARMS = {"canary": (CANARY, "challenger", "champion"), "watch": (WATCH, "champion", "previous")}


def spell(kind, new, old, count, start=0, recorded=True, seconds=1):
    """Requests that take turns between the newer drafter and the older."""
    noise, entries = np.random.default_rng(start), []
    for at in range(start, start + count):
        arm, (share, gain, extra) = (ARMS[kind][1], new) if at % 2 else (ARMS[kind][2], old)
        steps = int(noise.integers(20, 100))
        tokens, passes = round(steps * gain), steps * (1 + extra * noise.uniform(0.9, 1.1))
        entry = Entry(str(at), Path("f"), 0, at * seconds, 0.5, tokens, steps, passes, arm, 2)
        entries.append(replace(entry, drafted_steps=round(share * steps) if recorded else None))
    return entries


def verdict(kind, entries, config=CONFIG):
    move = next_move(ARMS[kind][0], entries, config)
    return move and move.action


@pytest.mark.parametrize("kind", ARMS)
@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize("probing", [0.01, 0.15])
def test_a_trial_in_which_little_was_drafted_waits(kind, recorded, probing):
    entries = spell(kind, (0.1, 1.02, probing), RESTING, 3000, recorded=recorded)
    eager = replace(CONFIG, canary_requests=8)
    assert {verdict(kind, entries[:count], eager) for count in (8, 16, 100, 3000)} == {None}


@pytest.mark.parametrize(
    ("kind", "new", "action"),
    [
        ("canary", (1.0, 2.4, 0.3), "promote"),
        ("canary", (1.0, 1.6, 0.3), "drop"),
        ("canary", RESTING, "drop"),
        ("watch", DRAFTING, "keep"),
        ("watch", RESTING, "roll back"),
    ],
)
def test_a_trial_is_decided_by_the_requests_from_when_either_arm_drafted(kind, new, action):
    loaded = spell(kind, (0.1, 1.02, 0.08), RESTING, 2000)
    assert verdict(kind, loaded + spell(kind, new, DRAFTING, 80, start=2000)) == action


def test_a_challenger_wins_against_a_champion_that_rests():
    assert verdict("canary", spell("canary", DRAFTING, RESTING, 40)) == "promote"


def test_a_challenger_that_never_drafts_holds_up_retraining_for_a_day_only():
    entries = spell("canary", RESTING, RESTING, 26 * 6, seconds=600)
    assert verdict("canary", entries[: 23 * 6]) is None
    assert "too little was drafted" in next_move(CANARY, entries, CONFIG).reason


def test_a_few_noisy_requests_seldom_drop_a_better_challenger():
    def dropped():
        entries = []
        while not (move := next_move(CANARY, entries, replace(CONFIG, canary_requests=4))):
            entries += served(noise, len(entries), speeds, [0.7, 0.3], 2)
        return move.action == "drop"

    noise, speeds = np.random.default_rng(0), {"champion": 2, "challenger": 2.1}
    assert np.mean([dropped() for _ in range(200)]) < 0.07


def test_approval_holds_a_winner():
    assert canary(np.random.default_rng(0), 1.5, replace(CONFIG, approval=True)) == "hold"


@pytest.mark.parametrize(
    ("standing", "action"),
    [
        (replace(CANARY, pinned=True, champion=3), None),
        (replace(CANARY, champion=3), "drop"),
        (replace(CANARY, champion=2), "promoted by hand"),
        (replace(CANARY, challenger=None), "drop"),
        (replace(CANARY, canary=None), "start"),
        (replace(WATCH, champion=1), "keep"),
    ],
)
def test_an_operators_change_is_respected(standing, action):
    move = next_move(standing, [], CONFIG)
    assert (move and move.action) == action


def traffic(count, prompts=None):
    keys = np.random.default_rng(0).random(prompts or count)
    return [
        Entry(
            str(at), Path(str(at // 32)), at % 32, at, keys[at % len(keys)], 100, 50, 50, None, None
        )
        for at in range(count)
    ]


def test_a_retrain_replays_old_traces_and_never_trains_on_what_judges_it():
    chosen = choose_traces(traffic(1000), 799, CONFIG)
    assert all(entry.created >= 800 for entry in chosen.new + chosen.recent)
    assert all(entry.created < 800 for entry in chosen.replay + chosen.older)
    assert len(chosen.new) == len(chosen.replay) == 200 - len(chosen.recent)
    assert min(e.split_key for e in chosen.training) > CONFIG.held_out
    assert max(e.split_key for e in chosen.recent + chosen.older) <= CONFIG.held_out


def test_few_new_traces_are_repeated_each_time_beside_other_old_ones():
    chosen = choose_traces(traffic(1000), 939, CONFIG)
    times = Counter(entry.id for entry in chosen.repeated)
    assert {times[entry.id] for entry in chosen.new} == {3}
    assert [times[entry.id] for entry in chosen.replay] == [1] * 3 * len(chosen.new)


def test_a_prompt_that_is_asked_again_is_no_new_evidence():
    assert 0 < len(choose_traces(traffic(1000, prompts=30), -1, CONFIG).recent) < 10


@pytest.mark.parametrize(
    ("requests", "waited", "fallen", "reason"),
    [
        (200, 0, False, "volume"),
        (199, 0, True, "acceptance"),
        (30, 0, True, None),  # the gate would not have its evidence yet
        (1, 3600, False, "period"),
        (199, 3599, False, None),
        (0, 1e9, True, None),
    ],
)
def test_triggers(requests, waited, fallen, reason):
    assert due(traffic(requests), waited, fallen, CONFIG) == reason


@pytest.mark.parametrize(("rival", "reason"), [("2.0", "gain"), ("2.9", None), (None, None)])
def test_a_large_gain_is_followed_up_as_soon_as_the_gate_has_evidence(rival, reason):
    facts = {"tokens_per_step": "3.0"} | ({"rival_tokens_per_step": rival} if rival else {})
    rising = has_risen(facts, CONFIG)
    assert [due(traffic(n), 0, False, CONFIG, rising) for n in (30, 100)] == [None, reason]
    assert due(traffic(100, prompts=20), 0, False, CONFIG, rising) is None
